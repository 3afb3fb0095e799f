"""The all-to-alls that take tokens to their experts and back. Nothing overlaps them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from optracker.costs.work import streaming
from optracker.prediction.graph import Action, Added, CollectiveOp, Draft, Group, Node, Value
from optracker.prediction.passes.parallel.collectives import communicating, waiting
from optracker.trace import Call

_HOST_MS = 0.1  # an autograd function around a plain collective
_COUNT_BYTES = 8
_REGROUPING = Added("regrouping of the experts' tokens")
_READ_COUNTS = Action(Call("read of the experts' counts"), dispatch="operator", syncs=True)


class Exchanges:
    """Makes the nodes of each exchange. `sent` is always what an average GPU sends or gets.

    Args:
        load: The tokens of the fullest GPU over the mean.
        parts: Those into which tensor parallelism will split each rank's tokens.
    """

    def __init__(self, draft: Draft, group: Group, load: float, parts: int) -> None:
        self._draft, self._group, self._load, self._parts = draft, group, load, parts
        self._communicating, self._regrouping = cache(communicating), cache(_regrouping)

    def counts(self, node: Node, experts: int) -> list[Node]:
        """The GPUs tell each other how many tokens will come, and the host must read that."""
        counts = self._draft.add(Value(experts * _COUNT_BYTES, "int64"))
        told = self._all_to_all(experts * _COUNT_BYTES)
        return [node.beside(told, (), [counts]), node.beside(_READ_COUNTS, [counts])]

    def arrival(self, node: Node, experts: int, sent: Value, tokens: Sequence[int]) -> list[Node]:
        buffer, regrouped = (self._draft.add(sent.scaled(self._load)) for _ in range(2))
        regrouping = self._regroup(node, experts, sent, [buffer], regrouped)
        exchange = node.beside(self._exchange(sent), tokens, [buffer])
        return [exchange, *regrouping, waiting(node, [regrouped if regrouping else buffer])]

    def departure(self, node: Node, experts: int, sent: Value, made: Sequence[int]) -> list[Node]:
        buffer, received = (self._draft.add(sent.scaled(ratio)) for ratio in (self._load, 1))
        regrouping = self._regroup(node, experts, sent, made, buffer)
        exchange = node.beside(self._exchange(sent), [buffer] if regrouping else made, [received])
        # It counts as a change of the result, so that a rerun does not stop before it.
        arrived = waiting(node, [received, *made])._replace(updates=tuple(made))
        return [*regrouping, exchange, arrived]

    def _regroup(
        self, node: Node, experts: int, sent: Value, reads: Sequence[int], result: int
    ) -> list[Node]:
        """Tokens travel in the order of the GPUs. A GPU with several experts sorts them anew."""
        if experts == self._group.gpus:
            return []
        action = self._regrouping(sent.elements * self._load, sent.dtype or "float32")
        return [node.beside(action, reads, [result], _REGROUPING)]

    def _exchange(self, sent: Value) -> Action:
        return self._all_to_all(sent.size_bytes * self._load / self._parts)

    def _all_to_all(self, size_bytes: float) -> Action:
        return self._communicating(CollectiveOp("all_to_all", size_bytes, self._group, _HOST_MS))


def _regrouping(elements: float, dtype: str) -> Action:
    work = streaming("elementwise", elements, dtype, passes=2)  # whole rows move, as in a copy
    return replace(Action.of(_REGROUPING.name, work), dispatch="operator")
