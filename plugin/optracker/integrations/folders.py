"""Finds the configs and the running Hydra job. Every Hydra app imports this: keep it light."""

import sys
from pathlib import Path


def config_folder() -> Path:
    """conf/, which a wheel holds inside the package and a checkout beside plugin/."""
    package = Path(__file__).resolve().parents[1]
    shipped = package / "conf"
    return shipped if shipped.is_dir() else package.parents[1] / "conf"


def hydra_overrides() -> list[str]:
    """The overrides of the Hydra job that this process runs, if it runs one."""
    hydra = sys.modules.get("hydra.core.hydra_config")
    if hydra is not None and hydra.HydraConfig.initialized():
        return list(hydra.HydraConfig.get().overrides.task)
    return []
