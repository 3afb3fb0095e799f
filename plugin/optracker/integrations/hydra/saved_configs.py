"""Takes the secrets out of the configs that Hydra saves for `optracker train`."""

from contextlib import suppress
from pathlib import Path

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from optracker.errors.redaction import redact_config
from optracker.files import working_folder, write_atomically


def redact_saved_configs() -> None:
    """Hydra writes these files just before it starts a job, and has no hook for their content."""
    hydra, paths = HydraConfig.get(), []
    if hydra.output_subdir is not None:
        folder = Path(hydra.runtime.output_dir, hydra.output_subdir)
        paths += [folder / name for name in ("config.yaml", "hydra.yaml", "overrides.yaml")]
    if hydra.mode == RunMode.MULTIRUN:
        paths.append(working_folder() / hydra.sweep.dir / "multirun.yaml")
    for path in paths:
        with suppress(FileNotFoundError):
            saved = yaml.safe_load(path.read_bytes())
            if (redacted := redact_config(saved)) != saved:
                write_atomically(
                    path, yaml.safe_dump(redacted, sort_keys=False, allow_unicode=True)
                )
