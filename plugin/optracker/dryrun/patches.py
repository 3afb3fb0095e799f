"""Replacing a library's functions for the threads of a dry run.

Other threads get the original's behaviour from every replacement. So does any thread once the dry
run is over, in case a module has kept one.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Set
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from optracker.dryrun.threads import in_dry_run
from optracker.errors import OpTrackerError, warn

Function = Callable[..., Any]

_ABSENT = object()
# A wrapper that outlived an earlier dry run finds this one's replacement here.
_replacements: dict[int, Function] = {}  # by the original's id


class MissingGuard(BaseException):
    """Ends the job at once, also inside its `try: import library`."""

    def __init__(self, name: str) -> None:
        self.error = OpTrackerError(
            f"A dry run needs {name} to keep the job from doing harm, and the installed version "
            "lacks it. The job was stopped. Upgrade optracker, or install an earlier version."
        )


def named_arguments(function: Function, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The arguments of a call by name, with the defaults."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


class Patches(ExitStack):
    """Closing it puts the originals back, also in the modules that have imported one meanwhile.

    Args:
        are_guards: Whether a name that the library lacks stops the job. Otherwise a public name is
            passed over, since the job cannot call it either, and a private one gives a warning.

    Attributes:
        calls: How many calls the replacements have taken.
    """

    def __init__(self, are_guards: bool = False) -> None:
        super().__init__()
        self.is_active, self.calls = True, 0
        self._are_guards = are_guards
        self._aliased: dict[Any, Any] = {}  # the wrappers to be spread, by their originals
        self._originals: dict[int, tuple[Any, Any]] = {}  # with its wrapper, by the wrapper's id
        self.callback(self._take_back, set(sys.modules))

    def wrap(self, owner: Any, *names: str, aliases: bool = False) -> Callable[[Function], None]:
        """The decorated function replaces each, and gets the original before its arguments.

        With `aliases`, `spread_aliases` also replaces it where a module holds it, under any name.
        """

        def install(replacement: Function) -> None:
            for name in names:
                if hasattr(owner, name):
                    self._wrap(owner, name, replacement, aliases)
                elif self._are_guards:
                    raise MissingGuard(f"{_name_of(owner)}.{name}")
                elif name.startswith("_"):
                    warn(f"{_name_of(owner)}.{name} is gone, so this dry run may be wrong.")

        return install

    def answer(self, owner: Any, names: str, result: Any = None, aliases: bool = False) -> None:
        """Make each of the functions do nothing but return `result`."""
        self.wrap(owner, *names.split(), aliases=aliases)(lambda *_, **__: result)

    def compute(self, owner: type, name: str, getter: Callable[[Any], Any]) -> None:
        """Replace a property."""
        original = inspect.getattr_static(owner, name)

        def get(instance: Any) -> Any:
            if self.is_active and in_dry_run():
                self.calls += 1
                return getter(instance)
            return original.__get__(instance, type(instance))

        self.set(owner, name, property(get))

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Every thread sees this value. It is for the dry run's own objects, and for wrappers."""
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is value:  # else a library has wrapped it since
                delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)

        self.callback(restore)

    def spread_aliases(self, classes: Iterable[type] = ()) -> None:
        """Search every module, and `classes`, for aliases. Call this once after many `wrap`s."""
        wrappers, self._aliased = self._aliased, {}
        kinds = {staticmethod, *map(type, wrappers)}
        for owner in (*modules(), *classes) if wrappers else ():
            for name, value in names_in(owner).copy().items():
                if type(value) is staticmethod and type(value.__func__) in kinds:
                    if value.__func__ in wrappers:
                        self.set(owner, name, staticmethod(wrappers[value.__func__]))
                elif type(value) in kinds and value in wrappers:
                    self.set(owner, name, wrappers[value])

    def _wrap(self, owner: Any, name: str, replacement: Function, aliases: bool) -> None:
        found = inspect.getattr_static(owner, name, None)
        kind = type(found) if isinstance(found, classmethod | staticmethod) else None
        original = found.__func__ if kind else getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            if in_dry_run():
                current = replacement if self.is_active else _replacements.get(id(original))
                if current is not None:
                    self.calls += 1
                    return current(original, *args, **kwargs)
            return original(*args, **kwargs)

        def release() -> None:
            nonlocal replacement
            replacement = original  # a wrapper that lives on must not keep the job's objects alive
            _replacements.pop(id(original), None)

        wrapper = _resembling(original, call)
        _replacements[id(original)], self._originals[id(wrapper)] = replacement, (original, wrapper)
        self.callback(release)
        self.set(owner, name, kind(wrapper) if kind else wrapper)
        if aliases:
            self._aliased[original] = wrapper

    def close(self) -> None:
        self.is_active = False
        super().close()

    def __exit__(self, *error: Any) -> Any:
        self.is_active = False
        return super().__exit__(*error)

    def _take_back(self, known_modules: Set[str]) -> None:
        for module in modules(sys.modules.keys() - known_modules):
            for name, value in list(names_in(module).items()):
                while id(value) in self._originals:
                    vars(module)[name] = value = self._originals[id(value)][0]
        self._originals.clear()  # A wrapper that lives on holds us, and these hold the job's model.
        self._aliased.clear()


def forget_answers(module: ModuleType, patches: Patches) -> None:
    """Empty the caches of a module's functions, now and after the dry run.

    Libraries cache whether there is a GPU, and which packages are installed.
    """
    for function in list(names_in(module).values()):
        if isinstance(function, functools._lru_cache_wrapper):
            function.cache_clear()
            patches.callback(function.cache_clear)


def modules(names: Iterable[str] | None = None) -> list[ModuleType]:
    """The imported modules, or those of them that have these names."""
    found: Iterable[Any] = (
        list(sys.modules.values()) if names is None else map(sys.modules.get, names)
    )
    return [module for module in found if issubclass(type(module), ModuleType)]


def names_in(owner: Any) -> dict[str, Any]:
    """Return what `vars` does, without making a lazy module load itself."""
    names: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    return names


def _name_of(owner: Any) -> str:
    is_class = isinstance(owner, type)
    return f"{owner.__module__}.{owner.__name__}" if is_class else str(owner.__name__)


def _resembling(original: Any, call: Function) -> Any:
    if isinstance(original, type):
        names = {"__wrapped__": original, "_call": call, "__module__": original.__module__}
        return type.__new__(_ClassStandIn, original.__name__, (), names)
    if hasattr(type(original), "__get__"):
        return functools.wraps(original)(call)
    return _CallableStandIn(original, call)


class _CallableStandIn:
    """A built-in function does not become a method in a class, and is looked up in sets."""

    def __init__(self, original: Any, call: Function) -> None:
        self.__wrapped__, self._call = original, call
        self.__module__, self.__doc__ = getattr(original, "__module__", ""), original.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__name__


class _ClassStandIn(type):
    """Libraries also use a class in annotations, in `isinstance` and as a base."""

    def __new__(cls, name: str, bases: tuple[Any, ...], names: dict[str, Any]) -> Any:
        originals = tuple(b.__wrapped__ if isinstance(b, _ClassStandIn) else b for b in bases)
        return type(name, originals, names)

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return cls._call(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.__wrapped__, name)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__wrapped__)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return subclass is cls or issubclass(subclass, cls.__wrapped__)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__wrapped__

    def __hash__(cls) -> int:
        return hash(cls.__wrapped__)
