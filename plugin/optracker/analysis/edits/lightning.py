"""The writers for Lightning's Trainer and for Fabric, which share their strategies."""

import json
from collections.abc import Mapping, Sequence
from textwrap import indent

from optracker.analysis.edits import deepspeed, launch, loop, model, offload
from optracker.analysis.edits.change import FSDP1_NAMES, NEEDS_GPU, Change
from optracker.analysis.edits.sheet import UNKNOWN, Code

_GATHERING = """\
for stage in ("training", "validation", "test", "predict"):
    register_fsdp_forward_method(model, f"{stage}_step")"""


def write_trainer(change: Change) -> None:
    _set_hardware(change, "Trainer")
    _set_schedule(change)
    model.set_batch_size(change)
    model.set_optimizer(change)
    mesh = _mesh(change, "model.device_mesh")
    lines = model.model_lines(change, mesh)
    if mesh:  # a step is no call of forward, before which FSDP gathers the weights
        imported = "from torch.distributed.fsdp import register_fsdp_forward_method"
        change.sheet.define("model", imported)
        lines.append(_GATHERING)
    if lines and (mesh or "configure_model" in change.arguments):
        change.sheet.define("model", "import functools")
        hook = indent("\n".join(["build()", *lines]), "    ")
        lines = [
            "@functools.cache  # fit, validate and test each call it",
            f"def configure_model(build=model.configure_model):\n{hook}\n",
            "model.configure_model = configure_model",
        ]
    model.add_function(change, lines, "the call of fit")
    if "from_flags" in change.arguments:
        hook = " Call apply_plan in the before_fit of a subclass." if lines else ""
        change.sheet.advise(f"LightningCLI takes the Trainer's arguments as --trainer.NAME.{hook}")


def write_fabric(change: Change) -> None:
    _set_hardware(change, "Fabric")
    if (change.new.gpus > 1 or change.starts_sharding) and "launch" not in change.arguments:
        line = f"{change.names.get('fabric', 'fabric')}.launch()"
        elsewhere = "add after the call of Fabric, unless it is there"
        change.sheet.edit("settings", "add after this statement", line, elsewhere=elsewhere)
    loop.write_loop(change)
    model.set_optimizer(change)
    mesh = _mesh(change, "fabric.strategy.device_mesh")
    roles = {"fabric": "setup"} if mesh else {}
    if mesh and change.arguments.get("has_optimizer", True):
        roles["optimizer"] = "updater"
    model.add_function(change, model.model_lines(change, mesh), "the call of setup", roles)


def _set_hardware(change: Change, callee: str) -> None:
    """Set what Trainer and Fabric both take."""
    sheet = change.sheet
    has_run_on_cpu = change.facts.origin == "live" and not change.trace.ran_on_gpu
    if old := change.arguments.get("accelerator", has_run_on_cpu and UNKNOWN):
        sheet.argument("settings", callee, "accelerator", "auto", old)
    sheet.argument("settings", callee, "devices", *change.values("gpus_per_node"))
    sheet.argument("settings", callee, "num_nodes", *change.values("nodes"))
    precision, was = change.values("precision")
    sheet.argument("settings", callee, "precision", precision, was, change.untested_precision)
    if change.new.nodes > 1:
        launch.torchrun(change)
    if change.starts_spreading and change.arguments.get("sampler") == "stream":
        sheet.advise(loop.SPLIT_THE_DATA)
    if change.sharder == "deepspeed":
        _change_deepspeed(change, callee)
    elif change.sharder == "fsdp1":
        names = [FSDP1_NAMES.get(each) for each in change.values("strategy")]
        values = {"sharding_strategy": names, "cpu_offload": deepspeed.offloads(change)["param"]}
        _change_own(change, callee, "FSDPStrategy", values)
    elif change.sharder == "fsdp2" or change.job.tensor_parallel > 1:
        loop.set_own_fsdp2(change)
        for name, size in (("data", "ranks"), ("tensor", "tensor_parallel")):
            keyword = f"{name}_parallel_size"
            sheet.argument("strategy", "ModelParallelStrategy", keyword, *change.values(size))
        if change.differs("offload") and change.new.offload != "none":
            backends = "process_group_backend", offload.BACKENDS
            sheet.argument("strategy", "ModelParallelStrategy", *backends, untested=NEEDS_GPU)
    else:
        _set_strategy(change, callee)


def _set_strategy(change: Change, callee: str) -> None:
    """Set the strategy of a job that nothing shards yet."""
    new, untested, offloads = change.new, "", change.new.offload != "none"
    if not change.starts_sharding:
        if not (change.starts_spreading and change.leaves_weights_unused):
            return
        strategy = "ddp_find_unused_parameters_true"
    elif new.strategy == "zero1":
        strategy, untested = "deepspeed_stage_1", NEEDS_GPU
    elif change.takes_fsdp1:
        is_block = f"type(module).__name__ in {json.dumps(change.block_classes)}"
        policy = f"auto_wrap_policy=lambda module, recurse, **_: recurse or {is_block}"
        given = [policy, f'sharding_strategy="{FSDP1_NAMES[new.strategy]}"']
        given += ["cpu_offload=True"] if offloads else []
        strategy, untested = _made(change, "FSDPStrategy", *given), NEEDS_GPU
    else:
        strategy = _made(
            change,
            "ModelParallelStrategy",
            *(["parallelize_fn=lambda model, mesh: model"] if callee == "Fabric" else []),
            f"data_parallel_size={new.ranks}",
            f"tensor_parallel_size={new.tensor_parallel}",
            "save_distributed_checkpoint=False",
            *([f'process_group_backend="{offload.BACKENDS}"'] if offloads else []),
        )
    old = change.arguments.get("strategy", UNKNOWN)
    change.sheet.argument("settings", callee, "strategy", strategy, old, untested)
    if change.starts_sharding:
        saver = "trainer.save_checkpoint" if callee == "Trainer" else "fabric.save"
        change.sheet.advise(f"Save only through {saver}: state_dict() now holds shards.")
    if change.starts_sharding and change.leaves_weights_unused:
        change.sheet.advise("Freeze the weights that get no gradient, or no checkpoint will load.")


def _change_deepspeed(change: Change, callee: str) -> None:
    deepspeed.set_counts(change, NEEDS_GPU)
    deepspeed.set_optimizer(change)
    if change.arguments.get("takes_stage"):
        optimizer, weights = deepspeed.offloads(change).values()
        values = {"stage": deepspeed.stages(change), "offload_optimizer": optimizer}
        values["offload_parameters"] = weights
        if optimizer == (True, False):
            values["pin_memory"] = optimizer
        _change_own(change, callee, "DeepSpeedStrategy", values)
    else:
        deepspeed.set_stage(change, NEEDS_GPU)
        deepspeed.set_offload(change, NEEDS_GPU)


def _change_own(
    change: Change, callee: str, kind: str, values: Mapping[str, Sequence[object]]
) -> None:
    """Lightning runs these two strategies on GPUs alone. A job may have one by its name."""
    if "strategy" not in change.arguments:
        for name, (new, old) in values.items():
            change.sheet.argument("strategy", kind, name, new, old, NEEDS_GPU)
    elif any(new != old for new, old in values.values()):
        given = (f"{name}={new!r}" for name, (new, _) in values.items() if new is not False)
        made = _made(change, kind, *(each.replace("'", '"') for each in given))
        named = change.arguments["strategy"]
        change.sheet.argument("settings", callee, "strategy", made, named, NEEDS_GPU)


def _made(change: Change, kind: str, *arguments: str) -> Code:
    package = change.names.get("package", "lightning.pytorch")
    change.sheet.define("settings", f"from {package}.strategies import {kind}")
    return Code.call(kind, *arguments)


def _mesh(change: Change, own: str) -> str | None:
    """An expression for the mesh over which the script must shard the model, if it must."""
    is_by_strategy = change.takes_fsdp1 or change.new.strategy == "zero1"
    if not change.starts_sharding or is_by_strategy:
        return None
    if change.new.strategy == "hsdp":
        return model.new_mesh(change, f"{own}.device_type")
    return own if change.splits_layers else f'{own}["data_parallel"]'


def _set_schedule(change: Change) -> None:
    """Arguments that count batches must count as many steps as before."""
    sheet, arguments, facts = change.sheet, change.arguments, change.facts
    new, old = change.values("accumulation")
    sheet.argument("settings", "Trainer", "accumulate_grad_batches", new, old)
    if new != old and "on_train_batch_end" in arguments:
        sheet.advise(f"on_train_batch_end now runs {new} times for each update, not {old}.")
    for name in ("limit_train_batches", "val_check_interval"):
        if batches := arguments.get(name):
            sheet.argument("settings", "Trainer", name, max(round(batches * new / old), 1), batches)
    if change.steps is None:
        return
    updates = max(len(facts.optimizers), 1)  # Lightning counts those of each optimizer
    was = facts.planned_steps * updates if facts.planned_steps else UNKNOWN
    if facts.steps_follow_epochs:
        sheet.argument(
            "settings", "Trainer", "max_epochs", -1, arguments.get("max_epochs", UNKNOWN)
        )
        was = UNKNOWN
    sheet.argument("settings", "Trainer", "max_steps", change.steps * updates, was)
