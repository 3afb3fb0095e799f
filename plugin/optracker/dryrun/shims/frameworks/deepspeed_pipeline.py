"""DeepSpeed's pipelines and mixtures of experts: every layer and expert is built on this rank."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import distributed
from torch.nn import Module

from optracker.dryrun.patches import Patches, named_arguments
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState
from optracker.errors import OpTrackerError
from optracker.jobs import JobSpec
from optracker.jobs.mesh import parallel
from optracker.jobs.spec import is_kind


class LayerSpec:
    """Stands in for DeepSpeed's, where that is not installed. So do the next two."""

    def __init__(self, typename: type[Module], *args: Any, **kwargs: Any) -> None:
        self.build = partial(typename, *args, **kwargs)


class TiedLayerSpec(LayerSpec):
    def __init__(self, key: str, *args: Any, forward_fn: Any = None, **kwargs: Any) -> None:
        kwargs.pop("tied_weight_attr", None)
        super().__init__(*args, **kwargs)
        self.key, self.forward_fn = key, forward_fn


class PipelineModule(Module):
    """The shim below gives it its meaning."""


def _build(model: Any, layers: Iterable[Any]) -> None:
    """Layers with one key are one module."""
    tied: dict[str, Module] = {}
    model.forward_funcs = []
    for number, layer in enumerate(layers):
        function = getattr(layer, "forward_fn", None)
        if is_kind(layer, "TiedLayerSpec"):
            if layer.key not in tied:
                tied[layer.key] = layer.build()
            layer = tied[layer.key]
        elif is_kind(layer, "LayerSpec"):
            layer = layer.build()
        if isinstance(layer, Module) and all(layer is not known for known in model.children()):
            model.add_module(str(number), layer)
        model.forward_funcs.append(partial(function, layer) if function else layer)


@shim("deepspeed.pipe")
def _pipeline(pipe: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(pipe.PipelineModule, "__init__")
    def _(
        _: Any,
        model: Any,
        layers: Iterable[Any],
        num_stages: int | None = None,
        topology: Any = None,
        loss_fn: Any = None,
        **options: Any,
    ) -> None:
        Module.__init__(model)
        stages = topology.get_dim("pipe") if topology else num_stages or 1
        if not (dry.spec.world_size or dry.settings.gpus):
            dry.spec |= JobSpec(world_size=stages)
        if dry.world_size % stages:
            raise OpTrackerError(
                f"PipelineModule: {stages} stages do not divide the {dry.world_size} GPUs of the "
                f"job. Set optracker.gpus to a multiple of {stages}."
            )
        distributed.init_process_group()
        dry.spec |= parallel("pipeline_parallel", stages)
        if topology and topology.get_dim("model") > 1:
            dry.cannot_model("the model axis of DeepSpeed's topology")
        if is_kind(model, "DualPipeVModule"):
            dry.cannot_model("DualPipeV (predicted as 1F1B)")
        model.loss_fn, model.num_stages = loss_fn, stages
        _build(model, layers)
        if options.get("activation_checkpoint_interval"):
            dry.checkpoint(model.children())

    @patches.wrap(pipe.PipelineModule, "forward")
    def _(_: Any, model: Any, value: Any) -> Any:
        for function in model.forward_funcs:
            value = function(value)
        return value


@shim("deepspeed.moe.layer")
def _experts(module: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(module.MoE, "__init__")
    def _(original: Any, *args: Any, **kwargs: Any) -> None:
        given = named_arguments(original, *args, **kwargs)
        dry.spec |= parallel("expert_parallel", given["ep_size"])
        original(**given | {"ep_size": 1})
