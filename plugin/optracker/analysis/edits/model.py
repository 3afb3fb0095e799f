"""What every framework changes alike: the model's blocks, the optimizer and the loader.

The model is changed in place, so that its class, its methods and its checkpoints' keys stay.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from textwrap import indent

from optracker.analysis.edits import context_parallel, liger, tensor_parallel
from optracker.analysis.edits.change import LIGHTNING, NEEDS_GPU, Change
from optracker.prediction.features import FEATURES
from optracker.prediction.graph.blocks import blocks_of

_FUNCTION = "apply_plan"
_ONCE = "@functools.lru_cache(maxsize=1)  # once for each model"

_SELECTIVE = '''\
def keep_some():
    """Keep the results of attention and of every second matmul."""
    matmuls = {False: 0, True: 0}

    def is_kept(context, op, *args, **kwargs):
        if op.name() not in ("aten::mm", "aten::addmm"):
            return "scaled_dot_product" in op.name()
        matmuls[context.is_recompute] += 1
        return matmuls[context.is_recompute] % 2 == 1

    return torch.utils.checkpoint.create_selective_checkpoint_contexts(is_kept)'''
_REPOINTING = """\
shards = dict(zip(weights, model.parameters()))
for group in optimizer.param_groups:
    group["params"] = [shards.get(w, w) for w in group["params"]]"""


def model_lines(change: Change, mesh: str | None = None, has_switch: bool = False) -> list[str]:
    """The statements that change `model`, in torchtitan's order: split, checkpoint, compile, shard.

    Args:
        mesh: An expression for the `DeviceMesh` over which these lines must shard the model.
        has_switch: Whether the framework has an argument for the model's own checkpointing.
    """
    if "calls_parts" in change.arguments and mesh is None:
        _advise_for_each_model(change, has_switch)
        return list(liger.lines(change))
    lines = [*liger.lines(change), *context_parallel.lines(change)]
    lines += _sharding_options(change, mesh) if mesh else ()
    switches, wrapping = _checkpointing(change, has_switch)
    whole, each = _compiling(change)
    each = [*wrapping, *each, *(["fully_shard(block, **sharding)"] if mesh else [])]
    lines += switches
    if each and (blocks := _inside(change, blocks_of(change.trace.parameters))):
        lines += [f"for name in {_listed(blocks)}:", "    block = model.get_submodule(name)"]
        lines += [f"    {line}" for line in each]
    return [*lines, *whole, *(["fully_shard(model, **sharding)"] if mesh else [])]


def add_function(
    change: Change,
    lines: Sequence[str],
    before: str,
    roles: Mapping[str, str] | None = None,
    inner: str = "",
) -> None:
    """Define a function of `lines`, and call it on the finished model.

    Args:
        before: The words for that place, if its line is unknown.
        roles: The function's further parameters, each with the role of its variable. An
            `optimizer` gets the shards in place of the weights that it holds.
        inner: What leads from the model's variable, if that is a wrapper, to the model.
    """
    if not lines:
        return
    roles = {"model": "model", **(roles or {})}
    variables = {name: change.names.get(role) for name, role in roles.items()}
    if "optimizer" in roles:
        lines = ["weights = list(model.parameters())", *lines, _REPOINTING]
    sheet, has_line = change.sheet, "model" in change.sites
    is_inline = has_line and change.facts.framework == "lightning" and not variables["model"]
    body = indent("\n".join([*lines, "return model"] if is_inline else lines), "    ")
    once = ["import functools", _ONCE] if change.arguments.get("repeats") else []
    sheet.define("model", *once, f"def {_FUNCTION}({', '.join(variables)}):\n{body}")
    if is_inline:
        sheet.edit("model", "put the Trainer's model inside", f"{_FUNCTION}(...)")
        return
    first, *others = (name or role for role, name in variables.items())
    call = f"{_FUNCTION}({', '.join([first + inner, *others])})"
    remark = "" if all(variables.values()) else "  # under your own names"
    sheet.edit("model", "add before this line", call + remark, elsewhere=f"add before {before}")


def set_optimizer(change: Change) -> None:
    if not change.differs("optimizer") or not change.facts.optimizers:
        return
    style, (optimizer, *others) = change.new.optimizer, change.facts.optimizers
    callee, sheet = optimizer.name.rpartition(".")[2], change.sheet
    if style != "fused" or others:
        sheet.advise(FEATURES["optimizer"].instruction(style))
        return
    sheet.argument("optimizer", callee, "fused", True, optimizer.fused)
    if optimizer.foreach:
        sheet.argument("optimizer", callee, "foreach", None, True)


def set_batch_size(change: Change) -> None:
    new, old = change.values("batch_size")
    if new == old or "training_data" in change.arguments:  # DeepSpeed makes that loader
        return
    # Lightning splits a loader among the processes only after the script has asked for its length.
    is_longer = change.differs("accumulation") or change.facts.framework in LIGHTNING
    if is_longer and (asking := change.sheet.mention("length", "The loader's length changes. See")):
        change.sheet.advise(f"{asking}: a schedule must have as many updates as before.")
    has_seen_loaders = change.facts.origin == "dry" and "script" in change.names
    given = change.arguments.get("batch_size", None if has_seen_loaders else old)
    if given == old and not change.arguments.get("split_batches"):
        change.sheet.argument("loader", "the training DataLoader", "batch_size", new, old)
    else:
        change.sheet.advise(f"Give each process batches of {new} samples, not {old}.")


def _sharding_options(change: Change, mesh: str) -> Iterator[str]:
    change.sheet.define("model", "from torch.distributed.fsdp import fully_shard")
    yield f"mesh = {mesh}"
    if change.splits_layers:
        yield from tensor_parallel.lines(change)
        yield 'mesh = mesh["data_parallel"]'
    yield 'sharding = {"mesh": mesh}'
    if (dtype := change.autocast_dtype) and change.shards:
        imports = "import torch", "from torch.distributed.fsdp import MixedPrecisionPolicy"
        change.sheet.define("model", *imports)
        policy = f"\n    torch.{dtype}, cast_forward_inputs=False\n"
        yield f'sharding["mp_policy"] = MixedPrecisionPolicy({policy})'
    if change.new.strategy == "zero2":
        yield 'sharding["reshard_after_forward"] = False'
    if change.new.offload != "none":
        change.sheet.define("model", "from torch.distributed.fsdp import CPUOffloadPolicy")
        yield 'sharding["offload_policy"] = CPUOffloadPolicy()'


def new_mesh(change: Change, device_type: str) -> str:
    """An expression for a mesh of all GPUs, with the axes that the recipe needs."""
    change.sheet.define("model", "from torch.distributed.device_mesh import init_device_mesh")
    mesh = change.new.mesh
    axes = {"replicas": mesh.data} if change.new.strategy == "hsdp" else {}
    axes["data_parallel"] = mesh.shard
    if mesh.tensor > 1:
        axes["tensor_parallel"] = mesh.tensor
    names = str(tuple(axes)).replace("'", '"')
    return (
        f"init_device_mesh(\n    {device_type}, {tuple(axes.values())}, mesh_dim_names={names}\n)"
    )


def _checkpointing(change: Change, has_switch: bool) -> tuple[list[str], list[str]]:
    """The lines for the whole model, and those for each block."""
    (new, old), sheet = change.values("checkpointing"), change.sheet
    if new == old:
        return [], []
    paths = _inside(change, change.facts.transformers_models or ())
    models = [re.sub(r"\.(\d+)\b", r"[\1]", f"model.{path}".rstrip(".")) for path in paths]
    switch = change.names.get("checkpointing")
    no_cache = [f"{model}.config.use_cache = False" for model in models]
    if old != "none":
        if switch and new == "none" and not change.facts.checkpointed_modules:
            return [*(f"{model}.{switch}_disable()" for model in models), *no_cache], []
        sheet.advise("Switch the job's own activation checkpointing off.")
        if new == "none":
            return [], []
    if switch and new == "full":
        enabling = [f'{model}.{switch}_enable({{"use_reentrant": False}})' for model in models]
        return [] if has_switch else enabling, []
    sheet.define("model", "import functools", "import torch.utils.checkpoint")
    options = "use_reentrant=False"
    if new == "selective":
        options += ", context_fn=keep_some"
        sheet.define("model", _SELECTIVE)
    wrapping = [
        "block.forward = functools.partial(",
        "    torch.utils.checkpoint.checkpoint,",
        f"    block.forward, {options}",
        ")",
    ]
    return no_cache, wrapping


def _compiling(change: Change) -> tuple[list[str], list[str]]:
    """The lines for the whole model, and those for each block."""
    (new, old), sheet = change.values("compile"), change.sheet
    if new == old:
        return [], []
    if old and "compile" in change.sites:
        sheet.edit("compile", "remove the call of compile, and keep its model")
    elif old:
        sheet.advise("Switch the job's own torch.compile off.")
    if new in (False, "blocks"):
        return [], ["block.compile()"] if new else []
    mode, remark = ("", "") if new is True else (f'mode="{new}"', f"  # untested: {NEEDS_GPU}")
    if change.facts.framework != "lightning":
        return [f"model.compile({mode}){remark}"], []
    sheet.define("model", "import torch")
    arguments = ", ".join(filter(None, ["model.training_step", mode]))
    return [f"model.training_step = torch.compile({arguments}){remark}"], []


def _advise_for_each_model(change: Change, has_switch: bool) -> None:
    is_switched = has_switch and "checkpointing" in change.names
    for name in ("compile",) if is_switched else ("checkpointing", "compile"):
        if change.differs(name):
            label = FEATURES[name].label(getattr(change.new, name))
            change.sheet.advise(f"Use {label} in each module that the loop calls.")


def _inside(change: Change, paths: Sequence[str]) -> Sequence[str]:
    """The paths from the script's model, which may be one part of all that the trace holds."""
    if (part := change.names.get("part")) is None:
        return paths
    return [path[len(part) + 1 :] for path in paths if f"{path}.".startswith(f"{part}.")]


def _listed(blocks: Sequence[str]) -> str:
    """An expression for the list of these names."""
    numbers = defaultdict(list)
    for block in blocks:
        parent, dot, number = block.rpartition(".")
        numbers[parent + dot].append(int(number))
    lists = []
    for prefix, some in numbers.items():
        each = f"range({len(some)})" if some == list(range(len(some))) else str(some)
        lists.append(f'[f"{prefix}{{n}}" for n in {each}]')
    return lists[0] if len(lists) == 1 else "(\n    " + "\n    + ".join(lists) + "\n)"
