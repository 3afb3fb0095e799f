"""A row of a plan as changes to the job's script, and as arguments of Lightning's Trainer."""

from collections.abc import Callable
from typing import Any

from optracker.analysis.edits import context_parallel, hugging_face, lightning, plain
from optracker.analysis.edits.change import LIGHTNING, Change
from optracker.analysis.edits.support import job_options, missing_switches, obstacles_of
from optracker.analysis.estimate import Estimate
from optracker.analysis.recipe import Recipe
from optracker.prediction.features import FEATURES
from optracker.prediction.options import Options

_WRITERS = {
    "lightning": lightning.write_trainer,
    "fabric": lightning.write_fabric,
    "transformers": hugging_face.write_trainer,
    "accelerate": hugging_face.write_accelerate,
    "torch": plain.write_plain,
}

_WRITTEN = {*Recipe._fields, "gpus", "nodes", "precision"}
_STAGES = {"zero1": 1, "zero2": 2}
_OFFLOADING = {
    ("deepspeed_stage_2", "optimizer"): "deepspeed_stage_2_offload",
    ("deepspeed_stage_3", "weights"): "deepspeed_stage_3_offload",
    ("fsdp", "weights"): "fsdp_cpu_offload",
}
_ELSEWHERE = {
    "context_parallel": "context parallelism",
    "expert_parallel": "expert parallelism",
    "pipeline_parallel": "pipelines",
}


def code(row: Estimate) -> str:
    change = Change(row.trace, job_options(row.trace), row.prediction.options, _new_length(row))
    sheet = change.sheet
    for reason in obstacles_of(change):
        sheet.warn(f"This may fail, and is untested: {reason}.")
    _writer(change)(change)
    context_parallel.advise(change)
    if change.starts_sharding and len({each.dtype for each in row.trace.parameters}) > 1:
        sheet.advise("torch 2.13 shards weights of two dtypes together. Older versions may refuse.")
    if change.starts_spreading and (splitting := sheet.mention("split", "Seed the split at")):
        sheet.advise(f"{splitting}, or each process will train on the others' validation data.")
    if change.starts_spreading and (loading := sheet.mention("device_map", "The device_map at")):
        sheet.advise(f"{loading} must put the whole model on each process's own GPU.")
    for name in (name for name in row.what_if if name not in _WRITTEN and change.differs(name)):
        if words := FEATURES[name].instruction(row.what_if[name]):
            sheet.advise(words)
    return str(sheet)


def trainer_args(row: Estimate) -> dict[str, Any]:
    facts, options = row.trace.facts, row.prediction.options
    arguments: dict[str, Any] = {
        "accelerator": "gpu",
        "devices": options.gpus_per_node,
        "num_nodes": options.nodes,
    }
    if strategy := _strategy_name(options, bool(facts.deepspeed)):
        arguments["strategy"] = strategy
    # Where the job's own code chose the dtypes, the Trainer must not choose again.
    own_choice = facts.precision in (None, "32-true") and options.precision != "32-true"
    if "precision" in row.what_if or not own_choice:
        arguments["precision"] = options.precision
    arguments["accumulate_grad_batches"] = options.accumulation
    given = facts.arguments or {}
    if _keeps_epochs(row) and "max_epochs" in given and "limit_train_batches" not in given:
        arguments["max_epochs"] = given["max_epochs"]
    elif row.steps is not None:  # Lightning counts the update of each optimizer
        arguments["max_steps"] = row.steps * max(len(facts.optimizers), 1)
    return arguments


def _strategy_name(options: Options, has_deepspeed: bool) -> str | None:
    """Lightning's name for the layout, if it has one."""
    if options.ranks < options.gpus or options.expert_parallel > 1:
        return None
    name = "ddp" if options.strategy == "ddp" else "fsdp"
    has_stage = has_deepspeed or options.strategy == "zero1" or options.offload == "optimizer"
    if has_stage and options.strategy != "ddp":
        name = f"deepspeed_stage_{_STAGES.get(options.strategy, 3)}"
    if options.offload != "none":
        return _OFFLOADING.get((name, options.offload))
    return name if options.gpus > 1 else None


def _writer(change: Change) -> Callable[[Change], None]:
    """The framework's writer, unless it has no code for this recipe."""
    framework, new = str(change.facts.framework), change.new
    needs_deepspeed = change.starts_sharding and new.strategy == "zero1"
    if not change.facts.optimizers or (needs_deepspeed and framework not in LIGHTNING):
        return _write_in_words
    if change.splits_layers and not change.can_split_layers:
        return _write_in_words
    if change.has_own_layout or missing_switches(change).keys() - {"fused_kernels"}:
        return _write_in_words
    return _WRITERS.get(framework, _write_in_words)


def _keeps_epochs(row: Estimate) -> bool:
    facts = row.trace.facts
    return bool(facts.steps_follow_epochs) and row.length.steps == facts.planned_steps


def _new_length(row: Estimate) -> int | None:
    """The row's steps, unless the script would end there as it is."""
    facts = row.trace.facts
    by_epochs = _keeps_epochs(row) and "limit_train_batches" not in (facts.arguments or {})
    if by_epochs or row.steps == facts.planned_steps:
        return None
    # Where the trace does not tell the length, it is the one that the user gave.
    return row.steps if facts.planned_steps or row.steps != row.length.steps else None


def _write_in_words(change: Change) -> None:
    missing = missing_switches(change)
    for name in (name for name in FEATURES if name in _WRITTEN and change.differs(name)):
        new, old = change.values(name)
        words = [f"Change {name} from {old} to {new}."]
        if name in missing and (name not in _ELSEWHERE or old == 1):
            words.append(FEATURES[name].instruction(new))
            if name in _ELSEWHERE:
                words.append(f"torchtitan, Megatron and NeMo Automodel have {_ELSEWHERE[name]}.")
        change.sheet.advise(" ".join(words))
    if change.steps is not None:
        change.sheet.advise(f"End the run after {change.steps:,} updates.")
    change.sheet.launch(None)
