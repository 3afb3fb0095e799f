"""The owner of a moment of the training thread, by its stack."""

import dis
import os
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Literal, NamedTuple

import torch

from optracker.capture.live.lines import Line, is_users
from optracker.capture.live.stalls import LineUse
from optracker.loops.ledger.frames import self_of
from optracker.trace.timings import TimeKind

# What a frame says of all that runs below it: a part of its file's path, its functions, and a kind.
_REGIONS: tuple[tuple[str, str, TimeKind], ...] = (
    ("/torch/utils/data/dataloader.py", "__next__", "loader"),
    ("/torch/utils/data/dataloader.py", "__iter__ _shutdown_workers", "epoch"),
    ("/torch/_dynamo/convert_frame.py", "_compile", "compile"),
    ("/torch/_inductor/compile_fx.py", "compile_fx_inner", "compile"),
    ("/torch/serialization.py", "save", "checkpoint"),
    ("/torch/distributed/checkpoint/", "save async_save", "checkpoint"),
    ("/safetensors/", "save_file save_model", "checkpoint"),
    ("lightning", "save_checkpoint", "checkpoint"),
    ("/deepspeed/", "save_checkpoint", "checkpoint"),
    ("/transformers/", "_save_checkpoint save_pretrained", "checkpoint"),
    ("/accelerate/", "save_state", "checkpoint"),
)
# Lightning's loops, which may run a loader of any kind.
_LOOPS: tuple[tuple[str, str, TimeKind], ...] = (
    ("/loops/fetchers.py", "__next__", "loader"),
    ("/loops/evaluation_loop.py", "run", "validation"),
)
# These functions call a hook of each callback or logger.
_DISPATCHERS: tuple[tuple[str, str, TimeKind], ...] = (
    ("/trainer/call.py", "_call_callback_hooks", "callback"),
    ("/transformers/trainer_callback.py", "call_event", "callback"),
    ("/logger_connector/logger_connector.py", "log_metrics", "logger"),
    ("/fabric.py", "log_dict", "logger"),
)
_HOOKS = ("on_", "log_")
_LOGGING_LIBRARIES = """
    aim clearml comet_ml logging mlflow neptune tensorboard tensorboardX tqdm trackio wandb
"""
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_TORCH = torch.__file__.removesuffix("__init__.py")

_LONG_S = 0.005  # on a line that was quick in the tracked steps
_NO_CALLS = ("JUMP", "POP_JUMP_BACKWARD", "RESUME", "FOR_ITER")
_TENSOR_GLOBALS = ("torch", "F", "bool", "float", "int")


class Owner(NamedTuple):
    kind: TimeKind
    name: str | None = None
    line: Line = None


class Place(NamedTuple):
    """Where a sample found the thread. Whether an operator ran there is decided later.

    Attributes:
        owner: Who has the time if no operator ran.
        line: The innermost line outside the standard library, if tracked steps follow its file.
        instruction: The code and the offset in it that may have called an operator.
        in_torch: Whether torch's own code ran, which counts as an operator.
        callers: The user's functions and lines that led to an operator.
    """

    owner: Owner
    line: Line = None
    instruction: tuple[CodeType, int] | None = None
    in_module: bool = False
    in_torch: bool = False
    callers: tuple[tuple[CodeType, int], ...] = ()


OPERATORS, UNEXPLAINED = Place(Owner("operators")), Place(Owner("unexplained"))


class _Code(NamedTuple):
    """What is known of a function by its file and name."""

    origin: Literal["own", "installed", "standard", "torch", "framework"]
    library: str | None
    region: TimeKind | None
    dispatches: TimeKind | None
    loop: TimeKind | None


def place_of(frames: Sequence[FrameType], is_validating: bool) -> Place:
    """`frames` start with the innermost."""
    stack = [(frame, _known(frame.f_code.co_filename, frame.f_code.co_name)) for frame in frames]
    loops = {code.loop for _, code in stack}
    hook: Owner | None = None
    library, dispatched, function, line, in_module = None, None, None, None, False
    callers = []
    for frame, code in reversed(stack):
        name = frame.f_code.co_name
        if code.region:
            return Place(_in_region(code.region, frame, line, "validation" in loops, is_validating))
        if hook is library and code.origin in ("own", "framework") and not code.library:
            hook = None  # That library has called the training itself, as MLflow's autolog does.
        if dispatched and name.startswith(_HOOKS):
            hook, dispatched, line = Owner(dispatched, _class_of(frame.f_code)), None, None
            if name == "on_train_end" or hook.name == "OpTrackerCallback":
                return OPERATORS
        elif code.library and not hook:
            hook = library = Owner("logger", code.library)
        if code.origin == "own":
            function = function if name.startswith("<") else name
            line = frame.f_code.co_filename, frame.f_lineno
            callers.append((frame.f_code, frame.f_lineno))
        dispatched = code.dispatches or dispatched
        in_module |= name == "_call_impl"
    if "loader" in loops:
        return Place(Owner("validation" if "validation" in loops else "loader"))
    outside = (entry for entry in stack if entry[1].origin != "standard")
    inner, code = next(outside, (None, _known("", "")))
    is_traced = code.origin in ("own", "installed")
    is_operator = not (hook or is_traced)
    if inner is None or (is_operator and (is_validating or "validation" in loops)):
        return OPERATORS
    if is_operator:
        return Place(OPERATORS.owner, in_torch=True, callers=tuple(callers))
    innermost = (inner.f_code.co_filename, inner.f_lineno) if is_traced else None
    return Place(
        hook._replace(line=line) if hook else Owner("python", function, line or innermost),
        innermost,
        (inner.f_code, inner.f_lasti) if inner is frames[0] else None,
        in_module,
        code.origin == "torch" and not code.library,
    )


def owner_of(
    place: Place, seconds: float, uses: Mapping[Line, LineUse], is_occasional: bool = False
) -> Owner:
    """The owner of the seconds that a step spent at a place, as a usual or an occasional cost."""
    owner, use = place.owner, uses.get(place.line) if place.line else None
    if use is LineUse.STALLS:
        return owner
    if place.in_torch or use is LineUse.OPERATORS:
        # The operators of a rare step are in no trace, so nothing predicts them.
        if is_occasional and owner.kind == "callback":
            return owner._replace(kind="unexplained")
        branches = _untracked_branches(place, uses) if is_occasional else iter(())
        return next(branches, OPERATORS.owner)
    if use is LineUse.QUICK and owner.kind == "python" and seconds < _LONG_S:
        return OPERATORS.owner  # The model of the host covers ordinary Python.
    if place.instruction is None:
        return owner
    if _may_call_operator(*place.instruction):
        is_ordinary = place.in_module or place.line is None
        return OPERATORS.owner if is_ordinary else owner._replace(kind="unexplained")
    return owner._replace(kind="unexplained") if place.in_module and use is None else owner


def _untracked_branches(place: Place, uses: Mapping[Line, LineUse]) -> Iterator[Owner]:
    """The callers' lines that no tracked step ran, in functions that one did."""
    for code, number in place.callers:
        file = code.co_filename
        if file.startswith("<"):  # Many pieces of code share a name such as "<string>".
            continue
        if (file, number) not in uses and any((file, n) in uses for *_, n in code.co_lines()):
            yield Owner(
                "unexplained", None if "<" in code.co_name else code.co_name, (file, number)
            )


def _class_of(code: CodeType) -> str:
    """The class that defines a method. Python 3.10 knows only the method's own name."""
    path: str = getattr(code, "co_qualname", code.co_name)
    return path.split(".")[-2:][0].strip("<>")


def _in_region(
    kind: TimeKind, frame: FrameType, line: Line, in_validation: bool, after_validation: bool
) -> Owner:
    """A plain loop's validation has no known end, so a loader that starts may be training's."""
    if kind in ("checkpoint", "compile"):
        return Owner(kind, line=line)
    if in_validation:
        return Owner("validation")
    if kind == "epoch" or not getattr(self_of(frame), "_num_yielded", 1):
        return Owner("epoch")
    return Owner("validation" if after_validation else "loader")


@lru_cache(maxsize=8192)
def _known(filename: str, function: str) -> _Code:
    path = filename.replace(os.sep, "/")
    is_installed = "-packages/" in path
    is_standard = filename.startswith((_STANDARD_LIBRARY, "<frozen ")) and not is_installed
    if filename == "<string>" and function.startswith("__"):  # a method that dataclasses wrote
        return _Code("framework", None, None, None, None)
    if is_users(filename) and not is_installed:
        return _Code("own", None, None, None, None)

    def matching(table: tuple[tuple[str, str, TimeKind], ...]) -> TimeKind | None:
        return next(
            (k for part, names, k in table if part in path and function in names.split()), None
        )

    folders = path.rpartition("-packages/")[2].split("/")[:-1]
    library = next((name for name in _LOGGING_LIBRARIES.split() if name in folders[-3:]), None)
    if function == "__iter__":  # tqdm wraps the loader, whose time is not the bar's
        library = None
    found = library, matching(_REGIONS), matching(_DISPATCHERS), matching(_LOOPS)
    if is_standard:
        return _Code("standard", *found)
    if is_users(filename):
        return _Code("installed", *found)
    is_torchs = filename.startswith(_TORCH) or filename[:1] == "<"
    return _Code("torch" if is_torchs or "torchinductor_" in path else "framework", *found)


@lru_cache(maxsize=4096)
def _may_call_operator(code: CodeType, offset: int) -> bool:
    """A guess from the bytecode, for a line that no tracked step has shown with an operator."""
    lines = [(range(start, end), number) for start, end, number in code.co_lines()]
    number = next((number for span, number in lines if offset in span), None)
    spans = [span for span, other in lines if other == number]
    on_line = [i for i in dis.get_instructions(code) if any(i.offset in span for span in spans)]
    running = [instruction.opname for instruction in on_line if instruction.offset <= offset][-1:]
    if not running or running[0].startswith(_NO_CALLS):
        return False
    if "CALL" not in running[0]:
        return True  # It may be arithmetic on tensors.
    return any(
        hasattr(torch.Tensor, i.argval)
        if i.opname in ("LOAD_ATTR", "LOAD_METHOD")
        else i.opname in ("LOAD_GLOBAL", "LOAD_NAME") and i.argval in _TENSOR_GLOBALS
        for i in on_line
    )
