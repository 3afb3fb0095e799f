"""What a job asks for, as far as the shims have understood it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from torch.nn import Module
from torch.optim import Optimizer

from optracker.capture.fake import FakeMode
from optracker.dryrun.guard.sandbox import Sandbox
from optracker.dryrun.sites import Call, Place, called
from optracker.jobs import JobSpec
from optracker.jobs.fsdp import from_fsdp2
from optracker.settings import Settings

if TYPE_CHECKING:
    from optracker.dryrun.shims.loaders import Feed


class Evaluation(NamedTuple):
    """The evaluations that a Hugging Face Trainer would run."""

    trainer: Any
    runs_per_step: float
    follows_epochs: bool


@dataclass
class DryState:
    """The state of one dry run.

    Attributes:
        sandbox: The guard that the job runs in.
        settings: Ours. They choose the GPU that the job sees, and how many.
        trainer_overrides: Arguments that beat those of the job's Lightning Trainer.
        on_fit: Given by whoever follows a script, and called with the Trainer that starts to fit.
        on_compiled_call: Likewise, with the arguments of a compiled function.
        stage: Whether `on_fit` is for the Trainer's "train" or its "predict".
        spec: What the job has asked for so far.
        fsdp2_units: The arguments of its calls of `fully_shard`.
        axes: The true sizes of the axes of its meshes that it sees as 1, by their what-ifs.
        followed_axes: The what-ifs whose axes it has handed to torch, and not to code of its own.
        micro_batches: Into how many a pipeline's schedule cuts each batch of the loader.
        liger: The switches with which it has had Liger patch its model.
        model_takes_loss: Whether a model of transformers in training mode has taken its own loss.
        launched_with: The switches that `accelerate launch` would have set, once it is asked.
        validation_facts: How often it validates, as keywords of `RunFacts`.
        chosen: The modules of the facts "sharded_modules", "checkpointed_modules" and
            "compiled_modules".
        coded_settings: Those of an OpTrackerCallback that the job has.
        feeds: The loaders that training draws from.
        drawn_at: The user's lines that have begun an epoch of one.
        optimizers: Those that the job has made, and still holds.
        owns_process: Whether the process ends with the dry run, as that of a command does.
        is_set_up: Whether it has its model. Before, it may read its data to count the classes.
    """

    sandbox: Sandbox
    settings: Settings = field(default_factory=Settings)
    trainer_overrides: Mapping[str, Any] = field(default_factory=dict)
    on_fit: Callable[[Any], None] | None = None
    on_compiled_call: Callable[[Any], None] | None = None
    stage: str = "train"
    mode: FakeMode = field(default_factory=FakeMode)
    spec: JobSpec = field(default_factory=JobSpec)
    fsdp2_units: list[Mapping[str, Any]] = field(default_factory=list)
    axes: dict[str, int] = field(default_factory=dict)
    followed_axes: set[str] = field(default_factory=set)
    micro_batches: int = 1
    liger: dict[str, Any] | None = None
    model_takes_loss: bool = False
    launched_with: set[str] | None = None
    validation_facts: dict[str, Any] = field(default_factory=dict)
    evaluation: Evaluation | None = None
    notes: list[str] = field(default_factory=list)
    chosen: dict[str, list[Module]] = field(default_factory=dict)
    coded_settings: Settings | None = None
    feeds: list["Feed"] = field(default_factory=list)
    drawn_at: list[Place] = field(default_factory=list)
    optimizers: "WeakSet[Optimizer]" = field(default_factory=WeakSet)
    owns_process: bool = False
    is_set_up: bool = False

    @property
    def visible_gpus(self) -> int:
        """The GPUs of one node, for a job that takes all that there are."""
        return max((self.settings.gpus or 1) // (self.settings.nodes or 1), 1)

    @property
    def world_size(self) -> int:
        return self.spec.world_size or self.settings.gpus or 1

    @property
    def ranks(self) -> int:
        """The number of data-parallel ranks."""
        return max(self.world_size // self.spec.gpus_per_rank, 1)

    def ask(self, **what_ifs: Any) -> None:
        """Note a part of the job's recipe that the traced operations will not show."""
        self.spec |= JobSpec(what_ifs=what_ifs)

    def note_call(self, role: str, call: Call | None) -> None:
        """Note where the script makes a call whose arguments a plan may change."""
        self.spec |= called(role, call)

    def cannot_model(self, setting: str) -> None:
        self.spec |= JobSpec(unmodelled=(setting,))

    def has_idle_weights(self, updated: Iterable[Optimizer]) -> bool:
        """Whether one of the job's optimizers holds weights that none of `updated` does."""

        def weights_of(optimizers: Iterable[Optimizer]) -> set[int]:
            groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
            return {id(w) for group in groups for w in group["params"] if w.requires_grad}

        return bool(weights_of(self.optimizers) - weights_of(updated))

    def defer_reduction(self) -> None:
        self.spec |= JobSpec(defers_reduction=True)

    def unrecorded(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function whose work is no part of a step, such as one that saves a checkpoint."""
        with self.mode.unrecorded():
            return function(*args, **kwargs)

    def choose(self, fact: str, modules: Iterable[Module]) -> None:
        self.chosen.setdefault(fact, []).extend(modules)

    def checkpoint(self, modules: Iterable[Module]) -> None:
        if modules := list(modules):
            self.ask(checkpointing=self.spec.what_ifs.get("checkpointing", "full"))
            self.choose("checkpointed_modules", modules)

    def run_facts(self, model: Module) -> dict[str, Any]:
        names = {id(module): name for name, module in model.named_modules()}
        chosen: dict[str, Any] = {
            fact: tuple(dict.fromkeys(names[id(m)] for m in modules if id(m) in names))
            for fact, modules in self.chosen.items()
        }
        if "sharded_modules" in chosen:  # the whole model always is
            chosen["sharded_modules"] = tuple(filter(None, chosen["sharded_modules"]))
        layout = JobSpec(framework="torch", world_size=self.world_size, nodes=self.settings.nodes)
        spec = layout | from_fsdp2(self.fsdp2_units) | self.spec | JobSpec(**chosen)
        return spec.facts(is_dry=True) | self.validation_facts
