"""torch.distributed.pipelining: a schedule runs its micro-batches in turn, through all its stages.

A model that `pipeline` would cut stays whole. So does one that the script cuts by the size of a
mesh's axis, which it sees as 1. Of any other, this process has only the first rank's stages.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from optracker.capture.fake.memory import GPU, tensors_of
from optracker.dryrun.patches import Patches
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState
from optracker.jobs import JobSpec
from optracker.jobs.mesh import from_pipeline

CUT_BY_HAND = "a pipeline that the script cuts by hand (only its first GPU's part is traced)"


class _Uncut:
    """Stands in for a `Pipe`. Its first stage is the whole model, and the others do nothing."""

    def __init__(self, model: Module, stages: int) -> None:
        self._modules, self.num_stages = {0: model}, stages

    def get_stage_module(self, stage_idx: int) -> Module:
        if stage_idx not in self._modules:  # it may get an optimizer, which needs a weight
            self._modules[stage_idx] = torch.nn.PReLU(device=GPU)
        return self._modules[stage_idx]

    def info(self) -> "_Uncut":
        return self

    def build_stage(self, stage_index: int, device: Any, group: Any = None) -> Any:
        from torch.distributed.pipelining import PipelineStage

        module = self.get_stage_module(stage_index).to(device)
        stage: Any = PipelineStage(module, stage_index, self.num_stages, device, group=group)
        stage.is_uncut = True
        return stage


@shim("torch.distributed.pipelining")
def _pipelining(package: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(package, "pipeline", aliases=True)
    def _(
        _: Any, module: Module, mb_args: Any, mb_kwargs: Any = None, *rest: Any, **more: Any
    ) -> Any:
        cuts = rest[0] if rest else more.get("split_spec")
        return _Uncut(module, len(cuts) + 1 if cuts else _marked_stages(module, mb_args, mb_kwargs))

    def _marked_stages(module: Module, args: Any, kwargs: Any) -> int:
        """The model's forward marks its cuts. Those of a `split_policy` cannot be seen."""
        marks.clear()
        with dry.mode.unrecorded(), torch.no_grad():
            module.forward(*args, **kwargs or {})
        return len(marks) + 1 if marks else dry.axes.get("pipeline_parallel", dry.world_size)

    marks: list[None] = []
    patches.wrap(package, "pipe_split", aliases=True)(lambda _: marks.append(None))

    @patches.wrap(package, "build_stage", aliases=True)
    def _(_: Any, stage_module: Module, stage_index: int, pipe_info: Any, *a: Any, **k: Any) -> Any:
        stage = pipe_info.build_stage(stage_index, *a, **k)
        stage.submod = stage_module  # the script may have wrapped it
        return stage

    for kind in ("PipelineScheduleSingle", "PipelineScheduleMulti"):

        @patches.wrap(getattr(package.schedules, kind), "step")
        def _(_: Any, schedule: Any, *args: Any, **kwargs: Any) -> Any:
            return _step(dry, schedule, *args, **kwargs)


def _read(dry: DryState, schedule: Any) -> tuple[list[Module], bool]:
    """Note what the schedule asks for. Return the modules to run, and if they are the model."""
    stages = vars(schedule).get("_stages") or [schedule._stage]
    stages = sorted(stages, key=lambda stage: stage.stage_index)
    modules, gpus = [stage.submod for stage in stages], stages[0].num_stages // len(stages)
    is_whole, per_rank = gpus == 1, len(stages)
    if hasattr(stages[0], "is_uncut"):
        modules, is_whole = modules[:1], True
        if gpus == 1 and "pipeline_parallel" in dry.axes:
            per_rank = max(per_rank // dry.axes["pipeline_parallel"], 1)
    gpus = dry.axes.get("pipeline_parallel", 1) if gpus == 1 else gpus
    dry.spec |= from_pipeline(schedule, gpus, per_rank)
    if not is_whole:
        dry.spec |= JobSpec(traced_what_ifs={"pipeline_parallel": gpus}, unmodelled=(CUT_BY_HAND,))
    dry.followed_axes.add("pipeline_parallel")
    dry.micro_batches = schedule._n_microbatches
    return modules, is_whole


def _step(
    dry: DryState,
    schedule: Any,
    *args: Any,
    target: Any = None,
    losses: list[Tensor] | None = None,
    return_outputs: bool = True,
    loss_kwargs: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """It returns no outputs, as the first rank gets none."""
    (first, *others), is_whole = _read(dry, schedule)
    count = schedule._n_microbatches
    targets = [None] * count if target is None else list(torch.tensor_split(target, count))
    loss_fn = schedule._loss_fn
    for inputs, keywords, wanted in zip(
        *schedule._split_inputs(args, kwargs), targets, strict=True
    ):
        output = first(*inputs, **keywords)
        for module in others if is_whole else ():
            output = module(*output if isinstance(output, tuple) else [output], **keywords)
        if not schedule._has_backward:
            continue
        if is_whole:
            if wanted is None:
                wanted = _target_for(dry, loss_fn, output, loss_kwargs or {})
            loss = loss_fn(output, wanted, **loss_kwargs or {})
            del output
            loss.backward()
            if losses is not None:
                losses.append(loss.detach())
        else:
            sent: Sequence[Tensor] = [t for t in tensors_of([output]) if t.requires_grad]
            torch.autograd.backward(sent, [torch.empty_like(each) for each in sent])
    return None


def _target_for(dry: DryState, loss_fn: Any, output: Any, keywords: dict[str, Any]) -> Tensor:
    """Only the last rank is given the target. It holds classes, or else is like the output."""
    like = tensors_of([output])[0]
    with dry.mode.unrecorded(), torch.no_grad(), suppress(RuntimeError, ValueError, IndexError):
        loss_fn(output, like.new_empty(like.shape[:-1], dtype=torch.long), **keywords)
        return like.new_empty(like.shape[:-1], dtype=torch.long)
    return torch.empty_like(like, requires_grad=False)
