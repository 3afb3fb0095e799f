"""Reading OPTRACKER_OVERRIDES: a list of Hydra overrides in one string."""

import re
from typing import Any

from optracker.errors import OpTrackerError, quoted

_EXAMPLE = "Write overrides as in: steps=[3, 4] device=L4"
_TOKEN = re.compile(
    r"""(?P<quoted>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")
      | (?P<open>[\[{(]) | (?P<close>[\]})])
      | (?P<gap>\s+(?=[+~]*[\w.-]+\s*=))""",
    re.VERBOSE,
)
# Kept as typed, for the setting to read: Hydra takes version 2.10 for 2.1 and 200,000 for a sweep,
# and refuses "größe".
_PLAIN = re.compile(r"[\w./~ -]+|\d{1,3}(,\d{3})+")


def parse_overrides(text: str) -> list[tuple[str, Any]]:
    """The dotted key and the value of each override, in order."""
    return [_parse(override) for override in _split(text.lstrip("\ufeff").strip())]


def _split(text: str) -> list[str]:
    """Cut only before a `key=` outside brackets and quotes, because values may hold spaces."""
    cuts, depth = [0], 0
    for token in _TOKEN.finditer(text):
        depth += {"open": 1, "close": -1}.get(token.lastgroup or "", 0)
        if token.lastgroup == "gap" and depth == 0 and "=" in text[cuts[-1] : token.start()]:
            cuts.append(token.end())
    pieces = (text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True))
    return [" ".join(piece.strip().splitlines()) for piece in pieces if piece]


def _parse(override: str) -> tuple[str, Any]:
    try:
        from hydra.core.override_parser.overrides_parser import OverridesParser
        from hydra.errors import HydraException
    except ImportError:
        raise OpTrackerError('Overrides need Hydra: run "pip install hydra-core".') from None

    key, equals, value = (part.strip() for part in override.partition("="))
    if not (equals and value and re.fullmatch(r"\+{0,2}\w[\w. -]*", key)):
        raise OpTrackerError(f"{quoted(override)} is not key=value. {_EXAMPLE}")
    key = key.lstrip("+").removeprefix("optracker.")
    if _PLAIN.fullmatch(value) and value.lower() != "null":
        return key, value
    try:
        parsed = OverridesParser.create().parse_overrides([f"key={value}"])[0]
    except (HydraException, RecursionError):
        raise OpTrackerError(f"The value in {quoted(override)} is malformed. {_EXAMPLE}") from None
    if parsed.is_sweep_override():
        raise OpTrackerError(
            f"{quoted(override)} is a sweep. Give one value, or a list in brackets."
        )
    return key, parsed.value()
