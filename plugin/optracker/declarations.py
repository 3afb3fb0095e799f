"""Declaring a setting as a dataclass field, and spelling such fields out as keywords."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import field, fields
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Declaration(NamedTuple):
    """The description of a setting, from which its parsing, documentation and flag are made.

    Attributes:
        parse: Takes a value as people type it, and gives the one that is kept.
        choices: Empty where any value may be given.
        accepts: The type of the keyword argument, if that is wider than the field's own.
    """

    help: str
    parse: Callable[[Any], Any]
    default: Any = None
    choices: tuple[Any, ...] = ()
    accepts: Any = None
    group: str = ""


def declared(purpose: str, parse: Callable[[Any], Any], default: Any = None, **more: Any) -> Any:
    declaration = Declaration(purpose, parse, default, **more)
    return field(default=default, metadata={"declaration": declaration})


def declarations(kind: Any) -> dict[str, Declaration]:
    found = ((each, each.metadata["declaration"]) for each in fields(kind))
    return {each.name: own._replace(accepts=own.accepts or each.type) for each, own in found}


def takes(keywords: Mapping[str, Declaration]) -> Callable[[F], F]:
    """Spell a function's `**keywords` out in its signature, for `help` and for LightningCLI."""

    def spelled_out(function: F) -> F:
        signature = inspect.signature(function)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        added = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=each.accepts
            )
            for name, each in keywords.items()
            if name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        return function

    return spelled_out


def documented(keywords: Mapping[str, Declaration]) -> str:
    """The entries of a class docstring's `Args` section."""
    entries = (f"{name}: {each.help}." for name, each in keywords.items())
    indents: dict[str, Any] = {"initial_indent": " " * 8, "subsequent_indent": " " * 12}
    return "\n".join(textwrap.fill(entry, 100, **indents) for entry in entries)
