"""Which dimensions of an operator's tensors are one and the same, as in an einsum's equation."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from optracker.costs import count
from optracker.costs.arguments import integer, integers
from optracker.prediction.graph import layout
from optracker.trace import Call, TensorSpec, tensors_in

RESULT = -1
"""The position of the result among an operator's tensors."""

_POINTWISE = ("elementwise", "strided", "cast", "transpose")
_SELECTIONS = ("nonzero", "nonzero_numpy", "masked_select", "_unique2")


class End(NamedTuple):
    """A dimension of a tensor. If it does not `follow`, it only sets the others' size."""

    position: int
    spec: TensorSpec
    dim: int
    follows: bool = True


_Labelled = Iterator[tuple[object, End]]


@lru_cache(maxsize=4096)
def linked_dims(call: Call, result: TensorSpec) -> tuple[tuple[End, ...], ...]:
    """The groups of dimensions that change their size together."""
    groups: dict[object, list[End]] = {}
    for label, end in _labelled(call, tensors_in(call.inputs), result):
        if 0 <= end.dim < len(end.spec.shape) and end.spec.shape[end.dim] > 1:
            groups.setdefault(label, []).append(end)
    return tuple(map(tuple, groups.values()))


def _labelled(call: Call, specs: list[TensorSpec], result: TensorSpec) -> _Labelled:
    name, kinds = call.name.removeprefix("aten::"), {work.kind for work in count(call)}
    if not specs or name.startswith("new_"):
        return
    first, rank = specs[0], len(result.shape)
    if name == "einsum":
        yield from _of_einsum(call, specs, result)
    elif pair := layout.factors(call):
        yield from _of_product(specs, *pair)
    elif "scaled_dot_product" in name and len(specs) > 2:
        for position, labels in zip(range(len(specs)), ("q.", "k.", "k.", "qk"), strict=False):
            yield from _from_the_right(position, specs[position], labels)
        yield from _from_the_right(RESULT, result, "q.")
    elif "recurrence" in kinds:
        if result.shape[:-1] == first.shape[:-1]:  # and not the last state
            yield from _from_the_right(0, first, ".")
            yield from _from_the_right(RESULT, result, ".")
    elif name == "embedding":
        yield from _in_order(1, specs[1])
        yield from _in_order(RESULT, result)
    elif "nll_loss" in name or "cross_entropy_loss" in name:
        yield from _in_order(0, first, skipped={1})
        yield from _in_order(1, specs[1])
        yield from _in_order(RESULT, result)
    elif name in ("index", "_unsafe_index"):
        yield from _of_index(first, result)
    elif name in _SELECTIONS or (name == "where" and len(call.inputs) == 1):
        yield from ((0, End(0, first, dim, follows=False)) for dim in range(len(first.shape)))
        yield 0, End(RESULT, result, 0)
    elif name in ("gather", "index_select") and len(specs) > 1:
        dim = integer(call, 1, 0) % max(len(first.shape), 1)
        yield from ((label, end) for label, end in _in_order(0, first) if label != dim)
        yield from _in_order(1, specs[1]) if name == "gather" else [(dim, End(1, specs[1], 0))]
        yield from _in_order(RESULT, result)
    elif name == "stack":
        for position, spec in enumerate(specs):
            yield from _in_order(position, spec)
        yield from _in_order(RESULT, result, skipped={integer(call, 1, 0) % max(rank, 1)})
    elif (reduced := layout.reduced_dims(call, len(first.shape))) and result.numel < first.numel:
        yield from _in_order(0, first, reduced)
        yield from _in_order(RESULT, result, reduced if rank == len(first.shape) else ())
    elif kinds <= {*_POINTWISE} and layout.common_shape(s.shape for s in specs) == result.shape:
        for position, spec in (*enumerate(specs), (RESULT, result)):
            yield from _from_the_right(position, spec)
    elif (rank != len(first.shape) and first.numel) or "reshape" in name:  # a cache starts empty
        yield from _of_other_rank(first, result)
    else:
        yield from _of_same_rank(name, specs, result)


def _in_order(position: int, spec: TensorSpec, skipped: Sequence[int] | set[int] = ()) -> _Labelled:
    kept = (dim for dim in range(len(spec.shape)) if dim not in skipped)
    return ((label, End(position, spec, dim)) for label, dim in enumerate(kept))


def _from_the_right(position: int, spec: TensorSpec, last: str = "") -> _Labelled:
    """As broadcasting lines them up. `last` labels the last dimensions, and "." leaves one out."""
    for dim in range(-len(spec.shape), 0):
        label = last[dim] if -dim <= len(last) else dim
        if label != ".":
            yield label, End(position, spec, dim + len(spec.shape))


def _of_product(
    specs: list[TensorSpec], left: tuple[int, TensorSpec], right: tuple[int, TensorSpec]
) -> _Labelled:
    (*stacks, m, _), (*others, _, n) = left[1].shape, right[1].shape
    shape = (*(layout.common_shape([tuple(stacks), tuple(others)]) or ()), m, n)
    yield from _from_the_right(*left, "mk")
    yield from _from_the_right(*right, "kn")
    yield from _from_the_right(RESULT, TensorSpec(shape, ""), "mn")
    if left[0]:  # what is added comes first
        yield from _from_the_right(0, specs[0], "mn")


def _of_einsum(call: Call, specs: list[TensorSpec], result: TensorSpec) -> _Labelled:
    """The equation is not recorded, but each operand is first permuted into the result's order."""
    orders = (integers(child, 1) for child in call.children if child.name == "aten::permute")
    for position, (spec, order) in enumerate(zip(specs, orders, strict=False)):
        yield from ((label, End(position, spec, dim)) for label, dim in enumerate(order))
    yield from _in_order(RESULT, result)


def _of_index(source: TensorSpec, result: TensorSpec) -> _Labelled:
    """The indices are not recorded. What they pick is taken to grow with what they pick from."""
    old, new = list(enumerate(source.shape)), list(enumerate(result.shape))
    for side in (-1, 0):  # the dimensions that stay
        while min(len(old), len(new)) > 1 and old[side][1] == new[side][1]:
            (dim, _), (landed, _) = old.pop(side), new.pop(side)
            yield dim, End(0, source, dim)
            yield dim, End(RESULT, result, landed)
    # One pick from each row, such as a sample's last token, does not grow with the rows' length.
    is_pooled = len(new) == 1 < len(old) and old[0][1] == new[0][1] and old[1][1] > 1
    picked = [dim for dim, size in new if size > 1]
    if picked and not is_pooled:
        yield from (("picked", End(0, source, dim, follows=False)) for dim, _ in old)
        yield "picked", End(RESULT, result, picked[-1])


def _of_other_rank(source: TensorSpec, result: TensorSpec) -> _Labelled:
    if source.numel == result.numel:  # a copy in another shape
        result = TensorSpec(source.shape, result.dtype)
    for dim, size in enumerate(source.shape):
        equal = [at for at, each in enumerate(result.shape) if each == size]
        if source.shape[: dim + 1] == result.shape[: dim + 1]:
            equal = [dim]
        if len(equal) == 1:
            yield dim, End(0, source, dim)
            yield dim, End(RESULT, result, equal[0])


def _of_same_rank(name: str, specs: list[TensorSpec], result: TensorSpec) -> _Labelled:
    """A dimension that is padded, joined or repeated stays the same one. A top k's does not."""
    is_joined = name in ("cat", "concat", "concatenate")
    for position, spec in enumerate(specs if is_joined else specs[:1]):
        for dim, size in enumerate(spec.shape if len(spec.shape) == len(result.shape) else ()):
            if size == result.shape[dim] or name not in ("topk", "histc", "bincount"):
                yield dim, End(position, spec, dim, 2 * size > result.shape[dim])
    yield from _in_order(RESULT, result)
