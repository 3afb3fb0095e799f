"""Codecs between a list of values and a JSON column.

Records are stored by column, which compresses well and lets a whole column be checked at once.
msgspec does not fit: it has no columns or shared tables, and its parser refuses the lone surrogates
that a file name can put into a stored trace.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, pairwise
from operator import attrgetter
from typing import Any

from optracker.trace.limits import damaged, too_large


def checked_list(column: Any, where: str, *types: type) -> list[Any]:
    if type(column) is not list:
        raise damaged(f"{where} is not a list")
    if types and not set(map(type, column)) <= set(types):
        raise damaged(f"{where} holds a value of the wrong type")
    return column


class Column(ABC):
    @abstractmethod
    def encode(self, values: Sequence[Any]) -> Any: ...

    @abstractmethod
    def decode(self, column: Any, where: str) -> list[Any]:
        """The values, checked. `where` names the column in an error."""


class Plain(Column):
    """Values that JSON holds as they are."""

    def __init__(self, *types: type, among: Sequence[str] | None = None) -> None:
        self._types = types
        self._among = among

    def encode(self, values: Sequence[Any]) -> Any:
        return values

    def decode(self, column: Any, where: str) -> list[Any]:
        values = checked_list(column, where, *self._types)
        if self._among is not None and not set(values) <= set(self._among):
            raise damaged(f"{where} holds something other than {', '.join(self._among)}")
        return values


class Number(Plain):
    def __init__(self, *types: type, low: float, high: float) -> None:
        super().__init__(*types)
        self._low, self._high = low, high

    def decode(self, column: Any, where: str) -> list[Any]:
        values = super().decode(column, where)
        in_range = not values or (self._low <= min(values) and max(values) <= self._high)
        if not in_range or any(map(math.isnan, values)):
            raise damaged(f"{where} holds a number outside {self._low:g} to {self._high:g}")
        return values


class Nullable(Column):
    """A column with None among its values. `inner` must encode to a list."""

    def __init__(self, inner: Column) -> None:
        self._inner = inner

    def encode(self, values: Sequence[Any]) -> Any:
        return self._around_nones(values, self._inner.encode)

    def decode(self, column: Any, where: str) -> list[Any]:
        values = checked_list(column, where)
        return self._around_nones(values, lambda known: self._inner.decode(known, where))

    @staticmethod
    def _around_nones(values: Sequence[Any], convert: Callable[[list[Any]], Any]) -> list[Any]:
        known = iter(convert([value for value in values if value is not None]))
        return [None if value is None else next(known) for value in values]


class Added(Column):
    """A column that the first release did not write. Where it is absent, each row has `default`."""

    def __init__(self, inner: Column, default: Any) -> None:
        self._inner, self.default = inner, default

    def encode(self, values: Sequence[Any]) -> Any:
        return self._inner.encode(values)

    def decode(self, column: Any, where: str) -> list[Any]:
        return self._inner.decode(column, where)


class Reference(Column):
    """Positions in a table that holds each distinct value once."""

    def __init__(self, position_of: Callable[[Any], int], table: Sequence[Any]) -> None:
        self._position_of, self._table = position_of, table

    def encode(self, values: Sequence[Any]) -> Any:
        return list(map(self._position_of, values))

    def decode(self, column: Any, where: str) -> list[Any]:
        positions = checked_list(column, where, int)
        if positions and not 0 <= min(positions) <= max(positions) < len(self._table):
            raise damaged(f"{where} refers to an entry that does not exist")
        return list(map(self._table.__getitem__, positions))


class Lists(Column):
    """A tuple in each row, stored as a JSON list. `item` must encode to a list."""

    def __init__(self, item: Column) -> None:
        self._item = item

    def encode(self, values: Sequence[Any]) -> Any:
        return _split(self._item.encode(_joined(values)), list(map(len, values)))

    def decode(self, column: Any, where: str) -> list[Any]:
        rows = checked_list(column, where, list)
        return _split(self._item.decode(_joined(rows), where), list(map(len, rows)))


class Runs(Column):
    """A tuple in each row, stored as each row's length and one column of all their items."""

    def __init__(self, item: Column) -> None:
        self._item = item

    def encode(self, values: Sequence[Any]) -> Any:
        return {"counts": list(map(len, values)), "items": self._item.encode(_joined(values))}

    def decode(self, column: Any, where: str) -> list[Any]:
        if type(column) is not dict:
            raise damaged(f"{where} is not an object")
        counts = checked_list(column.get("counts"), f"{where}.counts", int)
        items = self._item.decode(column.get("items"), where)
        if min(counts, default=0) < 0 or sum(counts) != len(items):
            raise damaged(f"the counts of {where} do not add up")
        return _split(items, counts)


class Mappings(Column):
    """A mapping from text to plain values in each row."""

    def __init__(self, value: Plain) -> None:
        self._value = value

    def encode(self, values: Sequence[Any]) -> Any:
        return list(map(dict, values))

    def decode(self, column: Any, where: str) -> list[Any]:
        rows = checked_list(column, where, dict)
        self._value.decode([value for row in rows for value in row.values()], where)
        return rows


class Records(Column):
    """A column per field, in the order of the constructor. Unknown columns are ignored."""

    def __init__(self, kind: type, fields: dict[str, Column], most: int | None = None) -> None:
        self.kind, self.fields, self._most = kind, fields, most

    def encode(self, values: Sequence[Any]) -> Any:
        return {
            name: codec.encode(list(map(attrgetter(name), values)))
            for name, codec in self.fields.items()
        }

    def decode(self, column: Any, where: str) -> list[Any]:
        if type(column) is not dict:
            raise damaged(f"{where} is not an object")
        columns: list[list[Any]] = []
        for name, codec in self.fields.items():
            if name not in column and isinstance(codec, Added):
                columns.append([codec.default] * len(columns[0]))
                continue
            if name not in column:
                raise damaged(f"{where}.{name} is missing")
            columns.append(codec.decode(column[name], f"{where}.{name}"))
            if self._most is not None and len(columns[-1]) > self._most:
                raise too_large(f"{self._most:,} {where.rpartition('.')[2]}")
        if len(set(map(len, columns))) > 1:
            raise damaged(f"the columns of {where} differ in length")
        return list(map(self.kind, *columns))


class Objects(Records):
    """Stores one JSON object per record, for the few records that a person may want to read."""

    def encode(self, values: Sequence[Any]) -> Any:
        columns = super().encode(values)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def decode(self, column: Any, where: str) -> list[Any]:
        rows = checked_list(column, where, dict)
        columns = {name: [row.get(name) for row in rows] for name in self.fields}
        return super().decode(columns, where)


def _joined(rows: Sequence[Sequence[Any]]) -> list[Any]:
    return list(chain.from_iterable(rows))


def _split(items: Sequence[Any], counts: Sequence[int]) -> list[Any]:
    whole = tuple(items)
    return [whole[start:end] for start, end in pairwise(accumulate(counts, initial=0))]
