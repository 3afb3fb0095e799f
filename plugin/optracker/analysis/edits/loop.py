"""Changes to a loop of the script's own, whether Fabric, accelerate or nothing sets it up."""

from optracker.analysis.edits import model
from optracker.analysis.edits.change import Change
from optracker.analysis.edits.sheet import Code

SPLIT_THE_DATA = "Give each process a part of the data of its own."

_COUNTER = "batches_done"


def write_loop(change: Change, is_replicated: bool = False) -> None:
    """The batch, the accumulation and the run's length.

    Args:
        is_replicated: Whether the plan makes a replica of the model in place.
    """
    sheet, (new, old) = change.sheet, change.values("accumulation")
    model.set_batch_size(change)
    if change.steps is not None:
        sheet.advise(f"End the run, and its schedule, after {change.steps:,} updates.")
    if "accumulate" in change.arguments or change.sharder == "deepspeed":
        return
    is_ddp = change.new.replicas > 1 and not (change.shards or change.splits_layers)
    if old == 1 and new > 1 and "backward" in change.sites:
        _accumulate(change)
        if is_ddp:
            _defer_reduction(change, is_replicated)
        return
    if new != old:
        sheet.advise(
            f"Change the loop's accumulation, and the loss's divisor, from {old} to {new}."
        )
    if is_ddp and new > 1 and not change.facts.defers_reduction:
        sheet.advise("Run all batches of an update but the last without DDP's sync.")


def enclose(change: Change, last_line: int, context: str) -> None:
    """Put the loop's body into a `with`, from its start."""
    change.sheet.edit(
        "forward", f"indent up to line {last_line}, and put above", f"with {context}:"
    )


def set_own_fsdp2(change: Change) -> None:
    new, old = (strategy != "zero2" for strategy in change.values("strategy"))
    sheet = change.sheet
    if change.new.replicas > 1:
        sheet.argument("fully_shard", "fully_shard", "reshard_after_forward", new, old)
    if change.differs("offload"):
        policy = "OffloadPolicy" if change.new.offload == "none" else "CPUOffloadPolicy"
        sheet.define("fully_shard", f"from torch.distributed.fsdp import {policy}")
        sheet.argument("units", "every call of fully_shard", "offload_policy", Code(f"{policy}()"))


def _accumulate(change: Change) -> None:
    """All that follows backward is skipped, but in the last batch of an update."""
    batches, sheet, names = change.new.accumulation, change.sheet, change.names
    loss, framework = f"{names['loss']} / {batches}", names.get("framework")
    backward = f"{framework}.backward({loss})" if framework else f"({loss}).backward()"
    counting = f"{_COUNTER} += 1", f"if {_COUNTER} % {batches}:", "    continue"
    sheet.edit("loops", "add before this line", f"{_COUNTER} = 0")
    sheet.edit("backward", "replace this line with", backward)
    sheet.edit("backward", "then add after it", *counting)
    if "zero_grad" in names:
        is_first = f"if {_COUNTER} % {batches} == 0:"
        sheet.edit("zero_grad", "indent this line, and put above", is_first)
    sheet.advise(
        f"Up to line {sheet.line_of('backward')} the loop now runs for each of an update's "
        f"{batches} batches, and after it only for the last. Look at what it counts or sums."
    )


def _defer_reduction(change: Change, is_replicated: bool) -> None:
    batches, sheet = change.new.accumulation, change.sheet
    wrapped, framework = change.names["wrapped_model"], change.names.get("framework")
    is_last, last_line = f"{_COUNTER} % {batches} == {batches - 1}", sheet.line_of("backward")
    if is_replicated:
        line = f"{wrapped}.set_requires_gradient_sync({is_last})"
        sheet.edit("forward", "add before this line", line)
    elif framework and change.facts.framework == "fabric":
        is_earlier = is_last.replace("==", "<")
        enclose(change, last_line, f"{framework}.no_backward_sync({wrapped}, {is_earlier})")
    elif framework or "ddp" in change.sites:
        no_sync = f"{framework}.no_sync({wrapped})" if framework else f"{wrapped}.no_sync()"
        sheet.define("forward", "from contextlib import nullcontext")
        enclose(change, last_line, f"nullcontext() if {is_last} else {no_sync}")
    else:
        sheet.advise("Run all batches of an update but the last without DDP's sync.")
