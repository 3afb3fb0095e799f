"""Figures as people read them. Everything is ASCII, so that any log file can hold it."""

import math

from optracker.errors import listed as listed

GIB = 2**30
UNKNOWN = "unknown"


def figure(value: float, digits: int = 3) -> str:
    """`value` to that many significant digits, without an exponent. Whole digits are all kept."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    rounded = float(f"{value:.{digits}g}")
    decimals = digits - 1 - math.floor(math.log10(abs(rounded)))
    return f"{value:,.{min(max(decimals, 0), 8)}f}"


def span(low: float, high: float) -> str:
    return f"{figure(low, 2)}-{figure(high, 2)}"


def percent(share: float) -> str:
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{share:.1%}" if 0 < abs(share) < 0.0995 else f"{share:.0%}"


def gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:,.1f}"


def _time_unit(hours: float) -> tuple[float, str]:
    if hours < 1 / 60:
        return 3600, "s"
    if hours < 1:
        return 60, "min"
    return (1, "h") if hours < 100 else (1 / 24, "d")


def duration(hours: float) -> str:
    per_hour, unit = _time_unit(hours)
    return f"{figure(hours * per_hour, 2)} {unit}"


def duration_span(low_hours: float, high_hours: float) -> str:
    per_hour, unit = _time_unit((low_hours + high_hours) / 2)
    return f"{span(low_hours * per_hour, high_hours * per_hour)} {unit}"


def dollars(usd: float) -> str:
    if 0 < usd < 0.0001:
        return "<$0.0001"
    return f"${usd:.2f}" if 0.1 <= usd < 100 else f"${figure(usd, 2)}"


def rate(per_s: float, unit: str) -> str:
    """Format a rate with an SI prefix: "1.50 TFLOP/s"."""
    for scale, prefix in ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if per_s >= scale:
            return f"{figure(per_s / scale)} {prefix}{unit}/s"
    return f"{figure(per_s)} {unit}/s"


def counted(count: float, noun: str) -> str:
    return f"{round(count, 1):,.10g} {noun}{'' if count == 1 else 's'}"
