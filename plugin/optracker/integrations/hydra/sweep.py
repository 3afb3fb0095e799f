"""`-m` for every command: checking the jobs, naming them, and the table at the end.

Only the launching differs. `train` leaves it to Hydra's launchers. A script's jobs each get a
process, because Hydra would write its own files into the folder of a dry run.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType

from optracker.errors import OpTrackerError
from optracker.errors.redaction import redact, redact_override
from optracker.integrations.hydra.configs import completed, hydra_session
from optracker.integrations.mlflow.runs import LoggedRun, compare_address
from optracker.integrations.mlflow.store import viewing_hint
from optracker.report import terminal, text
from optracker.report.sweep import Job, sweep_table

MOST_JOBS = 1000


class JobResult(NamedTuple):
    job: Job
    run: LoggedRun | None = None
    status: int = 0


class Sweep(NamedTuple):
    """The jobs that some overrides ask for.

    Attributes:
        jobs: The overrides of each job.
        keys: The keys whose values differ from job to job.
        unlisted: The overrides, left out of `jobs`, whose values only Hydra's sweepers can list.
    """

    jobs: list[list[str]]
    keys: list[str]
    unlisted: list[str]


def run_sweep(
    overrides: Sequence[str],
    check: Callable[[list[str]], object],
    launch: Callable[[Sweep], Iterable[JobResult]],
) -> int:
    """Refuse a wrong job before the first starts. Returns the exit status of the worst job."""
    sweep = _expanded(overrides)
    for job in sweep.jobs:
        check(job)
    results = list(launch(sweep))
    runs = [result.run for result in results if result.run is not None]
    address = compare_address(runs)
    hint = viewing_hint(runs[0].tracking_uri) if address else ""
    terminal.show(f"\n{sweep_table([result.job for result in results], address)}{hint}")
    return max((result.status for result in results), default=0)


def job_name(title: object, overrides: Iterable[str], swept_keys: Iterable[str]) -> str:
    """The title, and the values that tell this job from the others."""
    keys = {key.lstrip("+") for key in swept_keys}
    pairs = (override.lstrip("+") for override in overrides)
    swept = (redact_override(pair) for pair in pairs if pair.partition("=")[0] in keys)
    return " ".join([redact(str(title)), *(pair.removeprefix("optracker.") for pair in swept)])


def announce(name: str) -> None:
    terminal.show(f"\noptracker: starting {text.plain(name)}")


def _expanded(overrides: Sequence[str]) -> Sweep:
    with hydra_session() as hydra:
        typed = [completed([override], None)[-1] for override in overrides]
        parsed = OverridesParser.create(hydra.config_loader).parse_overrides(typed)
        choices = [_values(override) for override in parsed]
    jobs = list(itertools.islice(itertools.product(*filter(None, choices)), MOST_JOBS + 1))
    if len(jobs) > MOST_JOBS:
        raise OpTrackerError(f"This sweep has more than {MOST_JOBS:,} jobs. Give fewer values.")
    keys = [override.key_or_group for override in parsed if override.is_sweep_override()]
    unlisted = [override for override, values in zip(overrides, choices, strict=True) if not values]
    return Sweep(list(map(list, jobs)), keys, unlisted)


def _values(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [override.input_line or ""]
    if not override.is_discrete_sweep() or override.value_type == ValueType.GLOB_CHOICE_SWEEP:
        return []
    values = itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1)
    return [f"{override.get_key_element()}={value}" for value in values]
