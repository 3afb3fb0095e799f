"""Changes to the config of a job that DeepSpeed runs, under any framework."""

from optracker.analysis.edits.change import Change

CONFIG = "DeepSpeed's config"

_STAGES = {"ddp": 0, "zero1": 1, "zero2": 2, "fsdp": 3, "hsdp": 3}


def stages(change: Change) -> tuple[int, int]:
    return _STAGES[change.new.strategy], _STAGES[change.job.strategy]


def set_stage(change: Change, untested: str = "") -> None:
    new, old = stages(change)
    change.sheet.key(CONFIG, "zero_optimization.stage", new, old, untested)
    if new == 3 and old < 3:  # without it, a saved model holds no weights
        gathers = "zero_optimization.stage3_gather_16bit_weights_on_model_save"
        change.sheet.key(CONFIG, gathers, True, untested=untested)


def offloads(change: Change) -> dict[str, tuple[bool, bool]]:
    """Whether each part is offloaded after the change, and before it."""
    new, old = change.values("offload")
    return {
        "optimizer": (new != "none", old != "none"),
        "param": (new == "weights", old == "weights"),
    }


def devices(is_offloaded: tuple[bool, bool]) -> list[str]:
    return ["cpu" if each else "none" for each in is_offloaded]


def set_offload(change: Change, untested: str = "") -> None:
    for part, pair in offloads(change).items():
        section, (new, old) = f"zero_optimization.offload_{part}", devices(pair)
        change.sheet.key(CONFIG, f"{section}.device", new, old, untested)
        if pair == (True, False):
            change.sheet.key(CONFIG, f"{section}.pin_memory", True, untested=untested)


def set_optimizer(change: Change) -> None:
    """Offload takes only DeepSpeed's Adam for CPUs. accelerate and the config choose it unasked."""
    is_on, was_on = offloads(change)["optimizer"]
    sheet, callee = change.sheet, change.names.get("optimizer")
    if was_on and not is_on:
        sheet.advise("If the script makes a DeepSpeedCPUAdam, make FusedAdam in its place.")
    if was_on or not is_on or change.is_hugging_face:
        return
    if callee not in ("Adam", "AdamW"):
        sheet.advise("If the script makes the optimizer, it must be DeepSpeedCPUAdam.")
        return
    sheet.define("optimizer", "from deepspeed.ops.adam import DeepSpeedCPUAdam")
    made = f"DeepSpeedCPUAdam((...).param_groups, adamw_mode={callee == 'AdamW'})"
    sheet.edit("optimizer", f"put the call of {callee} inside", made)


def set_counts(change: Change, untested: str = "", owns_accumulation: bool = False) -> None:
    """A count that the config states must agree with the script. "auto" follows by itself."""
    new, given = change.new, dict(change.arguments)
    if owns_accumulation:
        given.setdefault("gradient_accumulation_steps", change.job.accumulation)
    counts = {"gradient_accumulation_steps": new.accumulation}
    if new.batch_size:
        counts["train_micro_batch_size_per_gpu"] = new.batch_size
        counts["train_batch_size"] = new.batch_size * new.accumulation * new.ranks
    for name in (name for name in counts if name in given):
        change.sheet.key(CONFIG, name, counts[name], given[name], untested)
    if change.differs("precision"):
        change.sheet.advise(f"Enable the section for {new.precision} in {CONFIG}, and no other.")
