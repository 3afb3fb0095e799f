"""Arguments and launches that a Chrome trace leaves out, worked out from the events around them."""

from bisect import bisect_right
from collections import defaultdict
from operator import attrgetter

from optracker.capture.build.kernels import RuntimeCall
from optracker.capture.chrome.reader import Profile
from optracker.capture.events import Event
from optracker.trace import TensorSpec
from optracker.trace.limits import MAX_INTEGER

_CONVOLUTIONS = ("aten::conv1d", "aten::conv2d", "aten::conv3d")
_GENERAL_CONVOLUTIONS = ("aten::convolution", "aten::_convolution")
_DESTINATION_AND_SOURCE = {"Memcpy HtoD": ("cuda", "cpu"), "Memcpy DtoH": ("cpu", "cuda")}
_NO_THREAD = -1
_LOOKAHEAD = 40  # events, most of them the convolution's own


def infer_strides(events: list[Event]) -> None:
    """Infer strides from each convolution's output. Before torch 2.1 only shapes were recorded.

    The output is taken to be the first input of a later call that has its batch and channels.
    """
    for position, event in enumerate(events):
        if event.name not in _CONVOLUTIONS + _GENERAL_CONVOLUTIONS or len(event.inputs) < 7:
            continue
        x, weight, bias, stride = event.inputs[:4]
        if stride is not None or not (isinstance(x, TensorSpec) and isinstance(weight, TensorSpec)):
            continue
        if len(x.shape) != len(weight.shape) or len(x.shape) < 3:
            continue
        later = (e for e in events[position : position + _LOOKAHEAD] if e.start_ns >= event.end_ns)
        for value in (e.inputs[0] for e in later if e.inputs and e.thread == event.thread):
            if isinstance(value, TensorSpec) and (geometry := _geometry(x, weight, value)):
                event.inputs = (x, weight, bias, *geometry, *event.inputs[5:])
                break


def _geometry(
    x: TensorSpec, weight: TensorSpec, output: TensorSpec
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Strides and paddings that give this output."""
    if len(output.shape) != len(x.shape) or output.shape[:2] != (x.shape[0], weight.shape[0]):
        return None
    found = []
    for size, taps, wanted in zip(x.shape[2:], weight.shape[2:], output.shape[2:], strict=True):
        guess = size // max(wanted, 1)
        fits = [
            (stride, padding)
            for stride in (guess, guess + 1)
            for padding in (taps // 2, 0, 1, 2)
            if stride and (size + 2 * padding - taps) // stride + 1 == wanted
        ]
        if not fits:
            return None
        found.append(fits[0])
    return tuple(stride for stride, _ in found), tuple(padding for _, padding in found)


def place_copies(profile: Profile) -> None:
    """Give the tensors of each copy between host and GPU their devices. Events must be sorted."""
    copies = defaultdict(list)
    for event in profile.events:
        if event.name == "aten::copy_":
            copies[event.thread].append(event)
    devices = {
        event.correlation: sides
        for event in profile.device_events
        if event.kind == "copy" and (sides := _DESTINATION_AND_SOURCE.get(event.name[:11]))
    }
    for call in (call for call in profile.calls if call.correlation in devices):
        begun = bisect_right(copies[call.thread], call.start_ns, key=lambda event: event.start_ns)
        if begun and (copy := copies[call.thread][begun - 1]).end_ns >= call.start_ns:
            placed = (
                value._replace(device=device) if isinstance(value, TensorSpec) else value
                for value, device in zip(copy.inputs, devices[call.correlation], strict=False)
            )
            copy.inputs = (*placed, *copy.inputs[2:])


def restore_lists(nested_events: list[Event]) -> None:
    """The export drops long tensor lists. A CPU's `foreach` calls its operator on each member."""
    for event in nested_events:
        if not event.name.startswith("aten::_foreach_") or any(event.inputs[:1]):
            continue
        operator = event.name.removeprefix("aten::_foreach_")
        rows = [call.inputs for call in event.children if call.name.endswith(operator)]
        columns = list(zip(*rows, strict=False))
        shapes = [[getattr(value, "shape", None) for value in column] for column in columns]
        if columns and None not in shapes[0]:
            event.inputs = tuple(
                columns[at] if value is None and shapes[at : at + 1] == shapes[:1] else value
                for at, value in enumerate(event.inputs)
            )


def infer_launches(profile: Profile) -> None:
    """A kernel whose launch is not in the file was launched after the one that ran before it.

    Those that ran before all others were launched before the profile began, and stay orphans.
    """
    launches = {call.correlation: call for call in profile.calls}
    events = sorted(profile.device_events, key=attrgetter("start_ns"))
    known_streams = {event.stream for event in events if event.correlation in launches}
    last_ns: dict[int | None, int] = {}  # by stream, and over all of them
    if not profile.calls and profile.events:
        last_ns[None] = profile.events[0].start_ns
    inferred: dict[int, int] = {}
    for at, event in enumerate(events):
        stream = event.stream if event.stream in known_streams else None
        if launch := launches.get(event.correlation):
            last_ns[stream] = last_ns[None] = launch.start_ns
        elif stream in last_ns and event.start_ns > last_ns[stream]:
            correlation = inferred.setdefault(last_ns[stream], MAX_INTEGER + len(inferred))
            events[at] = event._replace(correlation=correlation)
    profile.device_events = events
    profile.calls += [
        RuntimeCall("", _NO_THREAD, ns, ns, number) for ns, number in inferred.items()
    ]
    profile.calls.sort(key=attrgetter("start_ns"))
