"""Running code when a module is imported, without importing it in advance."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from convolt.keras_integration.patch_registry import Patch, Prepend


class _HookFinder:
    def __init__(
        self, name: str, before: Callable[[], None], after: Callable[[ModuleType], None]
    ) -> None:
        self._name, self._before, self._after = name, before, after
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            self._loader: Any = spec.loader
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        sys.meta_path.remove(self)
        module.__loader__ = module.__spec__.loader = self._loader
        self._before()
        self._loader.exec_module(module)
        self._after(module)


def build_import_hook(
    name: str, after: Callable[[ModuleType], None], before: Callable[[], None] = lambda: None
) -> Iterator[Patch]:
    """Calls `before` and `after` around the import of `name`, or `after` now if it is imported."""
    if name in sys.modules:
        after(sys.modules[name])
    else:
        yield Prepend(sys, "meta_path", _HookFinder(name, before, after))
