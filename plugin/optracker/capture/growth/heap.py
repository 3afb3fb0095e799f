"""Search Python's heap for tensors, and for the lists that hold them. Nothing here keeps one."""

import gc
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch

_LEVELS = 4  # from a tensor up to its list, as through a dataclass in a tuple
_MOST_PATHS = 24  # each object that is looked for slows the search


class Place(NamedTuple):
    """Where a tensor lies in a list or a deque.

    Attributes:
        before, after: The entries on each side of it.
        names: The attributes, globals and keys that refer to the list. A local has none.
        is_metric: Whether the list is a state of torchmetrics.
    """

    before: int
    after: int
    maxlen: int | None
    names: frozenset[str]
    is_metric: bool


def tensors_by_address(
    address_of: Callable[[torch.Tensor], int], is_dry: bool
) -> dict[int, tuple[torch.Tensor, ...]]:
    """Every tensor with memory of its own, or in a dry run with the pretence of it."""
    kinds = {kind for kind in _subclasses(torch.Tensor) if _is_plain(kind, is_dry)}
    tensors = tuple(each for each in gc.get_referrers(*kinds) if type(each) in kinds)
    found: dict[int, list[torch.Tensor]] = {}
    with torch._C.DisableTorchFunction():
        for tensor in tensors:
            try:
                if tensor.layout == torch.strided:
                    found.setdefault(address_of(tensor), []).append(tensor)
            except RuntimeError:  # not every kind of tensor has a storage
                continue
    return {address: tuple(aliases) for address, aliases in found.items()}


def _subclasses(kind: Any) -> Iterator[type]:
    yield kind
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield from _subclasses(subclass)


def _is_plain(kind: Any, is_dry: bool) -> bool:
    if is_dry:
        return bool(kind.__module__.startswith("optracker."))
    wraps = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not wraps and not issubclass(kind, torch.nn.Parameter)


def places_of(wanted: Mapping[int, tuple[torch.Tensor, ...]]) -> dict[int, Place]:
    """The list that holds one of each address's tensors, for as many of the first as is cheap."""
    paths = tuple((address, each) for address, aliases in wanted.items() for each in aliases[-2:])
    ours = {id(wanted), *map(id, wanted.values())}
    places: dict[int, Place] = {}
    for _ in range(_LEVELS + 1):
        if not (paths := paths[:_MOST_PATHS]):
            break
        ours |= set(map(id, paths))
        referrers = tuple(gc.get_referrers(*(child for _, child in paths)))
        parents = tuple(r for r in referrers if id(r) not in ours and type(r) is not FrameType)
        paths = tuple(_climbed(paths, parents, places))
    return places


def _climbed(
    paths: tuple[tuple[int, Any], ...], parents: tuple[Any, ...], places: dict[int, Place]
) -> Iterator[tuple[int, Any]]:
    """Go up one level. A list is the place, unless it is itself an entry of a list."""
    for parent in parents:
        is_list = isinstance(parent, list | deque)
        entries = tuple(map(id, parent if is_list else gc.get_referents(parent)))
        for address, child in paths:
            if id(child) not in entries:
                continue
            if is_list:
                at, maxlen = entries.index(id(child)), getattr(parent, "maxlen", None)
                places[address] = Place(at, len(entries) - 1 - at, maxlen, frozenset(), False)
                yield address, parent
            elif isinstance(child, list | deque) and address in places:
                space = parent if isinstance(parent, dict) else getattr(parent, "__dict__", {})
                names = {str(name) for name, value in tuple(space.items()) if value is child}
                place = places[address]
                places[address] = place._replace(
                    names=place.names | names, is_metric=place.is_metric or "_reductions" in space
                )
            elif address not in places and not isinstance(parent, torch.nn.Module):
                yield address, parent
