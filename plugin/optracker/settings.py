"""Every setting, declared once.

The keywords of the callback and of `plan`, the Hydra group and the flags derive from `Settings`.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from optracker import parsing
from optracker.declarations import declarations, declared
from optracker.devices import Device, find_device, get_device
from optracker.devices.offers import parse_cloud
from optracker.devices.prices import parse_prices
from optracker.errors import OpTrackerError, did_you_mean, listed
from optracker.overrides import parse_overrides
from optracker.trace.listing import METRICS, Listing
from optracker.what_ifs import WhatIfs

OVERRIDES_VARIABLE = "OPTRACKER_OVERRIDES"
DEFAULT_DEVICE = "H100"
DEFAULT_TARGETS = ("T4", "L4", "A10G", "L40S", "A100", "H100", "H200")

_STEP_CHOICES = ("steps", "every_n_steps", "sample_probability")

_of_links = partial(declared, parse=parsing.positive, group="links")
_of_run = partial(declared, group="run")


def _steps(value: Any) -> tuple[int, ...]:
    steps = {parsing.whole_number(step, least=0) for step in parsing.items(value)}
    if not steps:
        raise OpTrackerError("the list is empty. To track nothing, set enabled to false.")
    return tuple(sorted(steps))


def _gpu(value: Any) -> Device:
    return get_device(value if isinstance(value, Device | os.PathLike) else parsing.text(value))


def _device(value: Any) -> Device | str:
    return "auto" if isinstance(value, str) and value.strip().lower() == "auto" else _gpu(value)


def _targets(value: Any) -> tuple[Device, ...]:
    return tuple(dict.fromkeys(map(_gpu, parsing.items(value))))


def _metrics(value: Any) -> tuple[str, ...]:
    names = [parsing.word(name) for name in parsing.items(value)]
    for name in names:
        if name not in METRICS:
            parsing.refuse(name, f"any of {', '.join(METRICS)}")
    return tuple(name for name in METRICS if name in names)


def _blacklist(value: Any) -> dict[str, tuple[str, ...]]:
    if not isinstance(value, Mapping):
        parsing.refuse(value, 'a mapping such as {"ops": ["aten::copy_"], "modules": ["head*"]}')
    return {
        _known_key(key, ("ops", "modules")): tuple(
            map(parsing.text, () if patterns is None else parsing.items(patterns))
        )
        for key, patterns in value.items()
    }


def _folder(value: Any) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else parsing.text(value)


class _Prices(dict[str, float]):
    """Parsed already: a device file's GPU keeps its price when an override drops that file."""


def _prices(value: Any, gpus: Iterable[Device | str] = ()) -> _Prices:
    if isinstance(value, _Prices):
        return value
    return _Prices(parse_prices(value, [gpu for gpu in gpus if isinstance(gpu, Device)]))


def _ranking(value: Any) -> str:
    if parsing.word(value) not in ("cost", "time"):
        parsing.refuse(value, "cost or time")
    return parsing.word(value)


_probability = partial(
    parsing.number, expected="a number from 0 to 1", allowed=lambda number: 0 <= number <= 1
)
_Path = str | os.PathLike[str]
_Names = Sequence[str] | str


@dataclass(frozen=True, kw_only=True)
class Settings(WhatIfs):
    """Every setting, as docs/configuration.md describes it.

    The constructor takes values as people write them (one name for a list, a number as text,
    OmegaConf containers) and keeps them as the plain types below.
    """

    enabled: bool = declared("False switches everything off", parsing.flag, True)
    steps: tuple[int, ...] | None = declared(
        "The optimizer iterations to track, from 0 in each `fit`. By default 5, 6 and 7, or the "
        "last of a shorter run, and a few more where batches vary in size",
        _steps,
        accepts=int | Sequence[int] | None,
    )
    every_n_steps: int | None = declared("Track every n-th step instead", parsing.whole_number)
    sample_probability: float | None = declared(
        "Track each step with this probability instead", _probability
    )
    device: Device | str = declared(
        'The GPU that the run is about: a name or a device file. "auto" is the one in use, else '
        "an H100",
        _device,
        "auto",
        accepts=_Path | Device,
    )
    targets: tuple[Device, ...] | None = declared(
        "The other GPUs to predict", _targets, accepts=Sequence[_Path | int | Device] | str | None
    )
    metrics: tuple[str, ...] | None = declared(
        "Any of flops, bytes, intensity and rates. By default all", _metrics, accepts=_Names | None
    )
    metrics_threshold_ms: float = declared(
        "Operators no longer than this are listed without metrics", parsing.not_negative, 0.0
    )
    blacklist: Mapping[str, tuple[str, ...]] | None = declared(
        'Glob patterns under "ops" and "modules" that stay out of the listings',
        _blacklist,
        accepts=Mapping[str, _Names] | None,
    )
    output_dir: str | None = declared(
        "Where the files go. By default a new folder in ./optracker_runs",
        _folder,
        accepts=_Path | None,
    )
    interconnect_gb_per_s: float | None = _of_links("The bandwidth between the GPUs of a node")
    network_gb_per_s: float | None = _of_links("The bandwidth out of one node")
    total_steps: int | None = _of_run(
        "The length of the whole run as traced, in place of the Trainer's", parsing.whole_number
    )
    prices: Mapping[str, float] | None = _of_run(
        "US dollars per GPU and hour, such as H100=2.5,L4=0.7", _prices
    )
    cloud: str | None = _of_run("Price whole instances of this provider, such as aws", parse_cloud)
    spot: bool = _of_run("Use spot prices, where they are known", parsing.flag, default=False)
    rank_by: str = _of_run("Recommend by cost (the default) or time", _ranking, default="cost")
    deadline_hours: float | None = _of_run("Recommend nothing slower", parsing.positive)
    budget_usd: float | None = _of_run("Recommend nothing dearer", parsing.positive)
    split_batch: bool = _of_run(
        "Let plans and advice change the batch and the GPU count of a step that mixes samples, as "
        "batch norm and a contrastive loss do",
        parsing.flag,
        default=False,
    )

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            value = field.default if value is None else self._parsed(field.name, value)
            object.__setattr__(self, field.name, value)
        given = [name for name in _STEP_CHOICES if getattr(self, name) is not None]
        if len(given) > 1:
            raise OpTrackerError(f"{listed(given)} each choose the steps. Set only one.")

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "Settings":
        """Make settings from a mapping. A key that does not exist is an `OpTrackerError`."""
        return cls(**{_known_key(key, SETTINGS): value for key, value in values.items()})

    def with_overrides(self, text: str | None = None) -> "Settings":
        """Apply the overrides in `text`, by default those of OPTRACKER_OVERRIDES."""
        if text is None:
            text = os.environ.get(OVERRIDES_VARIABLE, "")
        if not text.strip():
            return self
        settings = self
        try:
            # Prices come last: they may name a GPU whose file another override gives.
            for key, value in sorted(parse_overrides(text), key=lambda pair: "prices" in pair[0]):
                settings = settings._with(key, value)
        except OpTrackerError as error:
            raise OpTrackerError(f"{OVERRIDES_VARIABLE}: {error}") from None
        return settings

    def _with(self, dotted_key: str, value: Any) -> "Settings":
        key, _, entry = dotted_key.partition(".")
        key = _known_key(key, SETTINGS)
        if entry and key not in ("blacklist", "prices"):
            raise OpTrackerError(f'"{key}" has no entry "{entry}". Write {key}=VALUE.')
        if entry:
            added = self._parsed(key, {entry: value})
            value = type(added)({**(getattr(self, key) or {}), **added})
        replaces_choice = key in _STEP_CHOICES and value is not None
        changes: dict[str, Any] = dict.fromkeys(_STEP_CHOICES) if replaces_choice else {}
        return replace(self, **changes | {key: value})

    def _parsed(self, name: str, value: Any) -> Any:
        try:
            if name == "prices":
                return _prices(value, (self.device, *(self.targets or ())))
            return SETTINGS[name].parse(value)
        except OpTrackerError as error:
            raise OpTrackerError(f'Setting "{name}": {error}') from None

    @property
    def listing(self) -> Listing:
        blacklist = self.blacklist or {}
        return Listing(
            metrics=METRICS if self.metrics is None else self.metrics,
            metrics_threshold_ms=self.metrics_threshold_ms,
            blacklist_ops=blacklist.get("ops", ()),
            blacklist_modules=blacklist.get("modules", ()),
        )

    def main_device(self, gpu_in_use: str | None = None) -> Device:
        """The GPU that the run is about. `gpu_in_use` is the name that the driver reports."""
        device = self.device
        if not isinstance(device, Device):
            device = find_device(gpu_in_use or "") or get_device(DEFAULT_DEVICE)
        return replace(device, **self._given(group("links")))

    def target_devices(self) -> list[Device]:
        targets = map(get_device, DEFAULT_TARGETS) if self.targets is None else self.targets
        return [replace(target, **self._given(group("links"))) for target in targets]

    def _given(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


SETTINGS = declarations(Settings)


def group(name: str) -> list[str]:
    """The names of the settings in one group: "what-ifs", "links" or "run"."""
    return [setting for setting, declaration in SETTINGS.items() if declaration.group == name]


def _known_key(key: Any, choices: Iterable[str]) -> str:
    name = str(key).strip().lower()
    if name not in choices:
        hint = did_you_mean(name, choices) or f" The keys are {', '.join(choices)}."
        raise OpTrackerError(f'Unknown key "{key}".{hint}')
    return name
