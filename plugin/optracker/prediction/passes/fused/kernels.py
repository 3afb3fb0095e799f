"""The what-if `fused_kernels`: Liger's kernels, for the loss alone or for the layers too."""

from typing import Any

from optracker.devices import Device
from optracker.devices.builtin import traits_of
from optracker.errors import OpTrackerError
from optracker.prediction.feature import TRACK_AGAIN, Feature, Move, Rewrite
from optracker.prediction.options import Options, called_names
from optracker.prediction.passes.compiler.compiled import ran_compiled
from optracker.prediction.passes.fused.layers import fuse_layers
from optracker.prediction.passes.fused.loss import fuse_loss
from optracker.prediction.passes.fused.routing import fuse_routing
from optracker.trace import Trace
from optracker.what_ifs import WhatIfs

_LEVELS = (False, "loss", True)


class FusedKernels(Feature):
    name = "fused_kernels"
    needs = "dataflow"
    reorders = True
    moves = (
        Move(False, "no fused kernels"),
        Move("loss", "a fused loss", "common", effort=2, frees_memory=True),
        Move(True, "fused kernels", "common", frees_memory=True),
    )

    def check_device(self, asked: WhatIfs, device: Device) -> None:
        if asked.fused_kernels and not traits_of(device).compiles:
            raise OpTrackerError(
                f"{device.name} is too old for Triton's kernels. Set fused_kernels=false for it."
            )

    def check_trace(self, trace: Trace, options: Options, recorded: Options) -> None:
        if _LEVELS.index(options.fused_kernels) < _LEVELS.index(recorded.fused_kernels):
            raise OpTrackerError(
                f"The step ran Liger's kernels, which hide what they replace. {TRACK_AGAIN}, "
                "without them."
            )
        if ran_compiled(trace):
            raise OpTrackerError(
                f"fused_kernels needs the operators, which a compiled step hides. {TRACK_AGAIN}, "
                "uncompiled."
            )

    def can_change(self, trace: Trace) -> bool:
        is_hidden = ran_compiled(trace) or self.recorded(trace)[self.name] is True
        return super().can_change(trace) and not is_hidden

    def recorded(self, trace: Trace) -> dict[str, Any]:
        """Liger's autograd functions all have its name. Those of losses start with their layer."""
        functions = [name for name in called_names(trace) if name.startswith("Liger")]
        others = [n for n in functions if "FusedLinear" not in n and "CrossEntropy" not in n]
        has_loss = any("FusedLinear" in name for name in functions)
        return {self.name: bool(others) or ("loss" if has_loss else False)}

    def apply(self, step: Rewrite) -> None:
        if not step.changes(self.name):
            return
        if not step.recorded.fused_kernels:
            step.apply(fuse_loss, bool(step.trace.validation))
        if step.options.fused_kernels is True:
            step.apply(fuse_layers, step.trains or not step.trace.validation)
            if step.options.expert_parallel == 1:  # All-to-alls need the sorted copies.
                step.apply(fuse_routing)

    def phrase(self, options: Options) -> str | None:
        if not options.fused_kernels:
            return None
        return "fused kernels" if options.fused_kernels is True else "fused loss"

    def instruction(self, value: bool | str) -> str:
        loss = "the output layer and the loss with Liger's LigerFusedLinearCrossEntropyLoss"
        if value is True:
            return f"Replace {loss}, and the norms, rotary embedding and gated MLPs with Liger's."
        return f"Replace {loss}." if value else "Leave Liger's kernels out."
