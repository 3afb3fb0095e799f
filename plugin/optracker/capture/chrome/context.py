"""The module and the user's line of each operator, from recorded Python frames."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple, TypeVar

from optracker.capture.build.kernels import RuntimeCall
from optracker.capture.events import Event
from optracker.trace.limits import MAX_CALL_DEPTH

_Timed = TypeVar("_Timed", Event, RuntimeCall)

_MODULE_FRAME = re.compile(r"nn\.Module: ((\w+)_\d+)$")
_LIGHTNING_MODULE = re.compile(r"\[pl\]\[module\]([^:]*): (.*)")
_LINE = re.compile(r"(.+\.py)\((\d+)\): ")
_LIBRARY = re.compile(
    r"(^|[/\\])(torch|lightning|pytorch_lightning|lightning_fabric|lightning_utilities)[/\\]"
    r"|(^|[/\\])(threading|contextlib|runpy|functools|typing)\.py$"
)
TRACKERS = "wandb|mlflow|tensorboard|tensorboardX|comet_ml|neptune|clearml|aim|dvclive|logging"
_PACKAGES = sys.stdlib_module_names.union(
    TRACKERS.split("|"),
    """PIL accelerate albumentations av bitsandbytes cv2 datasets decord deepspeed diffusers einops
    flash_attn h5py librosa liger_kernel matplotlib numpy pandas peft pyarrow requests scipy sklearn
    timm tokenizers torchaudio torchcodec torchmetrics torchvision tqdm transformers
    transformers_modules triton trl urllib3""".split(),  # noqa: SIM905
)
_INSTALLED = re.compile(r"-packages/|/lib/python[\d.]+/")


class Frame(NamedTuple):
    """A call of a module, or of a function of the user's."""

    start_ns: int
    end_ns: int
    thread: int
    label: str  # the module's name, or "file:line"
    module_class: str | None


@lru_cache(maxsize=4096)
def frame_of(name: str) -> tuple[str, str | None] | None:
    """The last two fields of a `Frame`, or None for a frame of torch's or Python's."""
    if module := _MODULE_FRAME.match(name):
        return module[1], module[2]
    line = _LINE.match(name)
    if line is None or _LIBRARY.search(line[1]):
        return None
    return sys.intern(f"{line[1]}:{line[2]}"), None


@lru_cache(maxsize=4096)
def is_own(line: str) -> bool:
    """The profiler strips `sys.path` from a file's name, so a library is known by its own."""
    path = line.replace("\\", "/")
    return not (re.split(r"[/.]", path)[0] in _PACKAGES or _INSTALLED.search(path))


@lru_cache(maxsize=4096)
def lines_in(stack: str) -> tuple[str | None, str | None]:
    """Old traces give each operator its stack, innermost frame first."""
    frames = filter(None, map(frame_of, stack.split(";")))
    return _source_and_caller(label for label, module_class in frames if module_class is None)


def _source_and_caller(inner_first: Iterator[str]) -> tuple[str | None, str | None]:
    source = next(inner_first, None)
    if source is None or is_own(source):
        return source, None
    return source, next(filter(is_own, islice(inner_first, MAX_CALL_DEPTH)), None)


def label_events(events: list[Event], frames: list[Frame]) -> dict[str, str]:
    """Set the module and lines of `events`, sorted by start. Returns each module's class."""
    for event, stack in enclosing(events, (f for f in frames if f.module_class is None)):
        event.source, event.caller = _source_and_caller(f.label for f in reversed(stack))
    # Lightning records the modules' true names. The profiler only numbers them by class.
    named = list(_lightning_modules(events))
    classes = {}
    for event, stack in enclosing(events, named or (f for f in frames if f.module_class)):
        path = stack[-1].label if named else ".".join(f.label for f in stack[:MAX_CALL_DEPTH])
        event.module = sys.intern(path)
        classes[path] = stack[-1].module_class or ""
    return classes


def _lightning_modules(events: Iterable[Event]) -> Iterator[Frame]:
    for event in events:
        if event.is_range and (module := _LIGHTNING_MODULE.match(event.name)):
            module_class = module[1].rpartition(".")[2]
            yield Frame(event.start_ns, event.end_ns, event.thread, module[2], module_class)


def enclosing(
    events: list[_Timed], frames: Iterable[Frame]
) -> Iterator[tuple[_Timed, list[Frame]]]:
    """Pair each event that starts inside any of `frames` with those frames, outermost first."""
    waiting = sorted(frames, key=lambda frame: (-frame.start_ns, frame.end_ns))
    stacks: dict[int, list[Frame]] = defaultdict(list)

    def open_at(thread: int, time_ns: int) -> list[Frame]:
        stack = stacks[thread]
        while stack and stack[-1].end_ns <= time_ns:
            stack.pop()
        return stack

    for event in events:
        while waiting and waiting[-1].start_ns <= event.start_ns:
            frame = waiting.pop()
            open_at(frame.thread, frame.start_ns).append(frame)
        if stack := open_at(event.thread, event.start_ns):
            yield event, stack
