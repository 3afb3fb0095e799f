"""The reader of the recipes of fp8 training, which TransformerEngine and torchao each have."""

from collections.abc import Mapping
from typing import Any

from optracker.jobs.spec import JobSpec

# TransformerEngine's recipes, each with its own scaling or the nearest.
_RECIPES = {
    "DelayedScaling": "tensorwise",
    "Float8CurrentScaling": "tensorwise",
    "MXFP8BlockScaling": "mxfp8",
}


def from_transformer_engine(recipe: Any = None) -> JobSpec:
    """No recipe is delayed scaling, and a mapping holds the keywords of that."""
    kind = type(recipe).__name__
    scaling = "tensorwise" if recipe is None or isinstance(recipe, Mapping) else _RECIPES.get(kind)
    return JobSpec(
        fp8_library="transformer_engine",
        what_ifs={"fp8": scaling or "tensorwise"},
        unmodelled=() if scaling else (f"{kind} (predicted as tensorwise fp8)",),
    )


def from_torchao(config: Any = None) -> JobSpec:
    """`config` is a `Float8LinearConfig`."""
    granularity = getattr(getattr(config, "cast_config_input", None), "scaling_granularity", None)
    is_rowwise = "axiswise" in str(granularity).lower()
    return JobSpec(what_ifs={"fp8": "rowwise" if is_rowwise else "tensorwise"})
