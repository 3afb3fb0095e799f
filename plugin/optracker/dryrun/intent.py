"""What a job asks for, as far as the shims have understood it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from optracker.capture.fake import FakeMode
from optracker.dryrun.guard.sandbox import Sandbox
from optracker.parsing import PRECISIONS
from optracker.settings import Settings

if TYPE_CHECKING:
    from optracker.dryrun.shims.loaders import Feed


@dataclass
class Intent:
    """The state of one dry run.

    Attributes:
        sandbox: The guard that the job runs in.
        settings: Ours. They choose the GPU that the job sees, and how many.
        trainer_overrides: Arguments that beat those of the job's Lightning Trainer.
        on_fit: Given by whoever follows a script, and called with the Trainer that starts to fit.
        on_compiled_call: Likewise, with the arguments of a compiled function.
        facts, what_ifs, unmodelled: For the trace's `RunFacts`.
        chosen: The modules of the facts "sharded_modules", "checkpointed_modules" and
            "compiled_modules".
        coded_settings: Those of an OpTrackerCallback that the job has.
        feeds: The loaders that training draws from.
        optimizers: How many the job has made.
        is_set_up: Whether it has its model. Before, it may read its data to count the classes.
    """

    sandbox: Sandbox
    settings: Settings = field(default_factory=Settings)
    trainer_overrides: Mapping[str, Any] = field(default_factory=dict)
    on_fit: Callable[[Any], None] | None = None
    on_compiled_call: Callable[[Any], None] | None = None
    mode: FakeMode = field(default_factory=FakeMode)
    facts: dict[str, Any] = field(default_factory=dict)
    what_ifs: dict[str, Any] = field(default_factory=dict)
    unmodelled: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    chosen: dict[str, list[Module]] = field(default_factory=dict)
    coded_settings: Settings | None = None
    feeds: list["Feed"] = field(default_factory=list)
    optimizers: int = 0
    is_set_up: bool = False

    @property
    def visible_gpus(self) -> int:
        """On one node, for a job that takes all that there are."""
        return max((self.settings.gpus or 1) // (self.settings.nodes or 1), 1)

    @property
    def world_size(self) -> int:
        return int(self.facts.get("world_size") or self.settings.gpus or 1)

    @property
    def ranks(self) -> int:
        """Those that share the data."""
        return max(self.world_size // int(self.what_ifs.get("tensor_parallel", 1)), 1)

    def unrecorded(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function whose work is no part of a step, such as one that saves a checkpoint."""
        with self.mode.unrecorded():
            return function(*args, **kwargs)

    def choose(self, fact: str, modules: Iterable[Module]) -> None:
        self.chosen.setdefault(fact, []).extend(modules)

    def checkpoint(self, modules: Iterable[Module]) -> None:
        if modules := list(modules):
            self.what_ifs.setdefault("checkpointing", "full")
            self.choose("checkpointed_modules", modules)

    def autocast_for(self, model: Module) -> AbstractContextManager[Any]:
        """A framework's mixed precision.

        A CPU autocasts by other rules than a GPU, whose rules `predict` applies. So it is on only
        for half-precision weights, which cannot meet fp32 ones without it.
        """
        half = PRECISIONS[self.facts.get("precision", "32-true")][1]
        if half is None or all(weight.element_size() != 2 for weight in model.parameters()):
            return nullcontext()
        return torch.autocast("cpu", getattr(torch, half))

    def run_facts(self, model: Module) -> dict[str, Any]:
        names = {id(module): name for name, module in model.named_modules()}
        chosen = {
            fact: tuple(dict.fromkeys(names[id(m)] for m in modules if id(m) in names))
            for fact, modules in self.chosen.items()
        }
        if "sharded_modules" in chosen:  # the whole model always is
            chosen["sharded_modules"] = tuple(filter(None, chosen["sharded_modules"]))
        return {
            "world_size": self.world_size,
            "nodes": self.settings.nodes or 1,
            "strategy": "ddp" if self.world_size > 1 else None,
            "what_ifs": dict(self.what_ifs) or None,
            "unmodelled_settings": tuple(dict.fromkeys(self.unmodelled)) or None,
            **chosen,
            **self.facts,
        }
