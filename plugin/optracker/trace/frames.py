"""A list of operations that converts to a DataFrame."""

from typing import Any, Protocol, TypeVar

from optracker.errors import OpTrackerError


class _HasRow(Protocol):
    def as_row(self) -> dict[str, object]: ...


T = TypeVar("T", bound=_HasRow)


class OperationList(list[T]):
    def to_pandas(self) -> Any:
        """A `pandas.DataFrame` with a row for each operation, and only plain values in it."""
        try:
            import pandas
        except ImportError:
            raise OpTrackerError("to_pandas() needs pandas. Run: pip install pandas") from None
        return pandas.DataFrame([op.as_row() for op in self])
