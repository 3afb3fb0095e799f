"""Acting on a library once it is imported, so that a script pays only for those that it uses."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextmanager
def on_import(names: Collection[str], action: Callable[..., None]) -> Iterator[None]:
    """Call `action` with the names of the modules that are there, and with each that follows."""
    imported = [name for name in names if sys.modules.get(name) is not None]
    finder = _Finder(names, action)
    sys.meta_path.insert(0, finder)
    try:
        if imported:
            action(*imported)
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder:
    def __init__(self, names: Collection[str], action: Callable[[str], None]) -> None:
        self._names, self._action = names, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._names:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                spec.loader = _Loader(spec.loader, self._action)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, action: Callable[[str], None]) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action(module.__spec__.name)
