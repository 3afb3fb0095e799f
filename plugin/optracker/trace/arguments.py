"""The arguments of a call as text."""

from optracker.trace.calls import Argument, TensorSpec

_SHOWN_ITEMS = 8


def joined(texts: list[str]) -> str:
    more = len(texts) - _SHOWN_ITEMS
    return ", ".join([*texts[:_SHOWN_ITEMS], f"+{more} more"] if more > 0 else texts)


def _argument(value: Argument) -> str:
    if isinstance(value, tuple) and not isinstance(value, TensorSpec):
        return f"[{joined(list(map(_argument, value)))}]"
    return repr(value)


def arguments_text(inputs: tuple[Argument, ...]) -> str:
    """Such as "float32[8, 16], None, [1, 1]". Long lists are cut."""
    return ", ".join(map(_argument, inputs))
