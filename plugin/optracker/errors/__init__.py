"""The one error and the one warning that optracker raises."""

import difflib
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from optracker.errors.redaction import redact, redact_override

_LONGEST_MESSAGE = 2000
_LONGEST_ECHO = 80
_LONGEST_READ = 4000  # This much of each end of a text is searched for secrets.


class OpTrackerError(Exception):
    """Bad input or misuse. The message says what was wrong, where, and what to do."""

    def __str__(self) -> str:
        return _printable(super().__str__(), _LONGEST_MESSAGE)


class OpTrackerWarning(UserWarning):
    """Something of ours failed or was skipped, and training goes on."""


def warn(message: str) -> None:
    """Warn without ever raising, so that `-W error` cannot turn our fault into a dead run."""
    message = _printable(message, _LONGEST_MESSAGE)
    try:
        warnings.warn(message, OpTrackerWarning, stacklevel=2)
    except OpTrackerWarning:
        print(f"OpTrackerWarning: {message}", file=sys.stderr)


@contextmanager
def forgiving(consequence: str) -> Iterator[None]:
    """Turn any fault into a warning."""
    try:
        yield
    except Exception as error:
        warn(f"{consequence}: {describe(error)}")


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, OpTrackerError) else f"{type(error).__name__}: {error}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with its leading space, that names the nearest choices; or nothing."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word[:_LONGEST_ECHO].casefold(), by_folded, n=2)
    return f" Did you mean {' or '.join(by_folded[n] for n in nearest)}?" if nearest else ""


def listed(items: Sequence[str], most: int = 3) -> str:
    """The first few items as a phrase: "a, b and 4 more"."""
    if len(items) > most:
        items = [*items[:most], f"{len(items) - most:,} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def shown(value: object) -> str:
    """A value from outside, on one short line of a message."""
    return _printable("nothing" if value is None else repr(value), _LONGEST_ECHO)


def quoted(text: object) -> str:
    """Quote a name for a message, and shorten it as `shown` does."""
    return (
        '"'
        + _printable(redact_override(str(text)[:_LONGEST_READ]), _LONGEST_ECHO).replace("\n", "\\n")
        + '"'
    )


def _printable(text: str, longest: int) -> str:
    """Drops secrets, the middle of a long text, and anything that a terminal would act on."""
    if len(text) > 2 * _LONGEST_READ:
        text = text[:_LONGEST_READ] + text[-_LONGEST_READ:]
    text = redact(text)
    if len(text) > longest:
        text = f"{text[: longest // 2]}...{text[-longest // 2 :]}"
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
