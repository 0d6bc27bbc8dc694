"""The registry of everything that Convolt changes in Keras, JAX and the import system.

A module declares a `PatchGroup`, and `install_patches` applies it. Nothing else in Convolt assigns
to another library's attributes. A later patch of the same attribute wraps the earlier one.
"""

import enum
import functools
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

type Method = Callable[..., Any]
type Revert = Callable[[], object]


class PatchFeature(enum.Enum):
    ACCELERATION = enum.auto()
    TENSORFLOW_SEMANTICS = enum.auto()
    THREAD_SAFETY = enum.auto()
    DIAGNOSTICS = enum.auto()
    COMPATIBILITY = enum.auto()
    WORKER_PROCESSES = enum.auto()
    DISTRIBUTED = enum.auto()


@dataclass(frozen=True)
class Wrap:
    """Replaces the existing attribute `owner.name` by `wrapper(original)`."""

    owner: Any
    name: str
    wrapper: Callable[[Any], Any]

    def apply(self) -> Revert:
        return Assign(self.owner, self.name, self.wrapper(getattr(self.owner, self.name))).apply()


@dataclass(frozen=True)
class Assign:
    """Sets an attribute of a class, module or object, or an item of a dictionary."""

    owner: Any
    name: Any
    value: Any

    def apply(self) -> Revert:
        owner, name = self.owner, self.name
        if isinstance(owner, dict):
            namespace, assign, delete = owner, owner.__setitem__, owner.__delitem__
        else:
            # An inherited attribute is not in `vars`, and is restored by deleting the override.
            namespace = vars(owner)
            assign, delete = functools.partial(setattr, owner), functools.partial(delattr, owner)
        revert: Revert = (
            functools.partial(assign, name, namespace[name])
            if name in namespace
            else functools.partial(delete, name)
        )
        assign(name, self.value)
        return revert


@dataclass(frozen=True)
class Prepend:
    """Inserts `value` at the start of the list `owner.name`, such as `sys.meta_path`."""

    owner: Any
    name: str
    value: Any

    def apply(self) -> Revert:
        getattr(self.owner, self.name).insert(0, self.value)
        return self._remove

    def _remove(self) -> None:
        with suppress(ValueError):
            getattr(self.owner, self.name).remove(self.value)


type Patch = Wrap | Assign | Prepend


@dataclass(frozen=True)
class PatchGroup:
    feature: PatchFeature
    build_patches: Callable[[], Iterable[Patch]]


_lock = threading.RLock()
_installed: dict[PatchGroup, list[tuple[Patch, Revert]]] = {}
"""In order of installation."""


def declare_patches(feature: PatchFeature) -> Callable[[Callable[[], Iterable[Patch]]], PatchGroup]:
    """Decorates a function that yields patches. It runs when the group is installed."""
    return functools.partial(PatchGroup, feature)


def install_patches(*groups: PatchGroup) -> None:
    """Installs the groups that are not installed yet: all of them or, after an error, none."""
    with _lock:
        previous = set(_installed)
        try:
            for group in groups:
                if group not in _installed:
                    applied = _installed[group] = []
                    for patch in group.build_patches():
                        applied.append((patch, patch.apply()))
        except BaseException:
            uninstall_patches(*(_installed.keys() - previous))
            raise


def uninstall_patches(*groups: PatchGroup) -> None:
    """Reverts `groups`, last installed first. A group that wraps one of them must be included."""
    with _lock:
        for group in [group for group in reversed(_installed) if group in groups]:
            for _, revert in reversed(_installed.pop(group)):
                revert()


def get_installed_patches() -> dict[PatchGroup, list[Patch]]:
    return {group: [patch for patch, _ in applied] for group, applied in _installed.items()}
