"""Values as people type them, the same in Python, in Hydra and on the command line."""

import contextlib
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any, NoReturn, TypeVar

from optracker.errors import OpTrackerError, did_you_mean, quoted, shown
from optracker.files import find_file

T = TypeVar("T")

FLAGS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}

# Lightning's names, with the dtype of the weights and that of autocast.
PRECISIONS = {
    "32-true": ("float32", None),
    "16-mixed": ("float32", "float16"),
    "bf16-mixed": ("float32", "bfloat16"),
    "16-true": ("float16", None),
    "bf16-true": ("bfloat16", None),
    "64-true": ("float64", None),
}
# A format alone means what Lightning's "16" and "bf16" do.
_SHORT_PRECISIONS = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed", "64": "64-true"}
_UNCLEAR_PRECISIONS = {
    "half": "may be 16-mixed (autocast) or 16-true (fp16 weights)",
    **dict.fromkeys(("amp", "mixed"), "may be 16-mixed or bf16-mixed"),
    "true": "may be 32-true, 16-true or bf16-true",
    "tf32": "is a setting of its own, beside the precision 32-true",
    "8": "is a setting of its own, fp8, beside the precision bf16-mixed or bf16-true",
}

MAX_COUNT = 10**15
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([,'\s])\d{3}(?:\1\d{3})*(?:\.\d+)?|(?:\.\d{3}){2,})")
_POINT_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_POWERS = {"k": 3, "K": 3, "M": 6}  # not "m": a deadline of 30m is no 30 million hours
_LIST_COMMA = re.compile(r"(?<!\d),|,(?!0\d\d\b)")  # not that of 1,000 or 1,024


def refuse(value: Any, expected: str) -> NoReturn:
    raise OpTrackerError(f"expected {expected}, not {shown(value)}.")


def flag(value: Any) -> bool:
    typed = str(value).strip().lower()
    return FLAGS[typed] if typed in FLAGS else refuse(value, "true or false")


def number(value: Any, expected: str, allowed: Callable[[float], bool]) -> float:
    if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, ArithmeticError):
            parsed = typed_number(value) if isinstance(value, str) else float(value)
            if math.isfinite(parsed) and allowed(parsed):
                return parsed
    refuse(value, expected)


def typed_number(typed: str) -> float:
    """Read a number as `float` does, and also 200,000 and 200k."""
    digits, power = typed.strip(), 0
    if digits[-1:] in _POWERS:
        digits, power = digits[:-1].rstrip(), _POWERS[digits[-1]]
    if grouped := _GROUPED.fullmatch(digits):
        digits = digits.replace(grouped[1] or ".", "")
    return float(Decimal(repr(float(digits))).scaleb(power))  # 8.2 * 1e6 is not whole


positive = partial(number, expected="a number above 0", allowed=lambda parsed: parsed > 0)
not_negative = partial(number, expected="a number of 0 or more", allowed=lambda parsed: parsed >= 0)


def whole_number(value: Any, least: int = 1, most: int = MAX_COUNT) -> int:
    if isinstance(value, str) and _POINT_OR_THOUSANDS.fullmatch(typed := value.strip()):
        raise OpTrackerError(
            f"{typed} may be {float(typed):g} or {typed.replace('.', '')}. Write one of those."
        )
    bounds = f"of {least} or more" if most == MAX_COUNT else f"from {least} to {most:,}"
    parsed = number(value, f"a whole number {bounds}", lambda n: least <= n and n.is_integer())
    return int(parsed) if parsed <= most else refuse(value, f"a number from {least} to {most:,}")


def text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        refuse(value, "a name")
    return str(value).strip()


def word(value: Any) -> str:
    return text(value).lower()


def items(value: Any) -> list[Any]:
    """Read a list. One item stands for a list of one, and text with commas for its parts."""
    if isinstance(value, Mapping):
        refuse(value, "a list")
    if isinstance(value, str):
        return [value] if find_file(value) else _LIST_COMMA.split(value)
    return list(value) if isinstance(value, Iterable) else [value]


def choice(value: Any, choices: Iterable[T], aliases: Mapping[str, T]) -> T:
    by_name = {str(each).lower(): each for each in choices}
    known, typed = {**aliases, **by_name}, str(value).strip().lower()
    if typed not in known:
        raise OpTrackerError(
            f"Unknown value {quoted(value)}.{did_you_mean(typed, by_name)} "
            f"The choices are {', '.join(by_name)}."
        )
    return known[typed]


def precision(value: Any) -> str:
    """Lightning's name for it."""
    typed = re.sub(r"[\s_]+", "-", str(value).strip().lower())
    typed = re.sub(r"^(torch\.)?(fp|float|f)-?(?=\d)", "", typed)
    typed = re.sub(r"^(torch\.)?bf(loat|p)?-?16", "bf16", typed)
    if typed in _UNCLEAR_PRECISIONS:
        raise OpTrackerError(f"{quoted(value)} {_UNCLEAR_PRECISIONS[typed]}.")
    known = typed in PRECISIONS or typed in _SHORT_PRECISIONS
    return choice(typed if known else value, PRECISIONS, _SHORT_PRECISIONS)


def torch_version(value: Any) -> str:
    if isinstance(value, float) and str(value).endswith(".1"):
        raise OpTrackerError(f"the number {value} may be {value} or {value}0. Put it in quotes.")
    major, _, minor = str(value).strip().partition(".")
    if not (major.isdecimal() and minor[:1].isdecimal()):
        refuse(value, 'a version like "2.4"')
    return str(value).strip()
