"""Every change to another library is in the registry, and uninstalling reverts it."""

from types import SimpleNamespace

import pytest

from convolt.keras_integration.patch_registry import (
    Assign,
    PatchFeature,
    PatchGroup,
    Prepend,
    Wrap,
    get_installed_patches,
    install_patches,
    uninstall_patches,
)

AUDIT = """
import builtins, importlib.util, multiprocessing.spawn, sys

from convolt.keras_integration import lifecycle, patch_registry

keras = lifecycle.load_keras()
import keras._tf_keras.keras

# Importing the patch modules changes nothing, but loads further modules of Keras and JAX.
lifecycle._list_patch_groups()
from keras.src import api_export
from keras.src.utils import module_utils

PACKAGES = ("keras", "jax", "jaxlib", "builtins", "multiprocessing", "importlib")
modules = [module for name, module in sys.modules.items() if name.partition(".")[0] in PACKAGES]
values = [value for module in modules for value in vars(module).values()]
classes = [value for value in values if issubclass(type(value), type)]
owners = {id(owner): owner for owner in [*modules, *classes, module_utils.tensorflow]}
namespaces = {key: vars(owner) for key, owner in owners.items()}
namespaces[id(api_export.REGISTERED_OBJS_TO_NAMES)] = api_export.REGISTERED_OBJS_TO_NAMES


def take_snapshot():
    snapshot = {(key, name): items[name] for key, items in namespaces.items() for name in items}
    # An alias is in `sys.modules` under another name than its own.
    for name, module in list(sys.modules.items()):
        if name.startswith(("keras.", "tensorflow")) and module.__name__ != name:
            snapshot[id(sys.modules), name] = module
    return snapshot | {(id(sys), "meta_path"): tuple(sys.meta_path)}


def find_changes(before, after):
    changes = {key for key in before.keys() | after.keys() if before.get(key) is not after.get(key)}
    if before[id(sys), "meta_path"] == after[id(sys), "meta_path"]:
        changes.remove((id(sys), "meta_path"))
    # Importing a submodule adds it to its package.
    return {
        (key, name)
        for key, name in changes
        if not getattr(after.get((key, name)), "__name__", "").endswith(f".{name}")
    }


def describe(changes):
    return sorted(f"{owners.get(key, key)}.{name}" for key, name in changes)


before = take_snapshot()
lifecycle.enable()
if not importlib.util.find_spec("tensorflow"):
    import tensorflow
changes = find_changes(before, take_snapshot())
groups = patch_registry.get_installed_patches().values()
registered = {(id(patch.owner), patch.name) for patches in groups for patch in patches}
assert len(changes) > 80 and (id(builtins), "__import__") in changes
assert not changes - registered, describe(changes - registered)
lifecycle.uninstall_all_patches()
remaining = find_changes(before, take_snapshot())
assert not remaining, describe(remaining)
"""


def test_enable_changes_only_registered_attributes_and_uninstall_reverts_them(python):
    result = python(AUDIT)
    assert result.returncode == 0, result.stderr


def test_uninstall_stacked_patches_restores_inheritance_items_and_lists():
    class Base:
        value = 1

    class Derived(Base):
        pass

    mapping, holder = {"kept": 1}, SimpleNamespace(finders=["old"])
    patches = [
        Wrap(Derived, "value", lambda value: value + 1),
        Wrap(Derived, "value", lambda value: value * 10),
        Assign(mapping, "added", 2),
        Prepend(holder, "finders", "new"),
    ]
    group = PatchGroup(PatchFeature.COMPATIBILITY, lambda: patches)
    install_patches(group, group)
    assert (Derived.value, mapping, holder.finders) == (20, {"kept": 1, "added": 2}, ["new", "old"])
    uninstall_patches(group)
    assert ("value" in vars(Derived), mapping, holder.finders) == (False, {"kept": 1}, ["old"])


def test_install_failing_group_reverts_earlier_groups():
    owner = SimpleNamespace(value=1)
    valid = PatchGroup(PatchFeature.COMPATIBILITY, lambda: [Assign(owner, "value", 2)])
    invalid = PatchGroup(PatchFeature.COMPATIBILITY, lambda: [Wrap(owner, "absent", id)])
    with pytest.raises(AttributeError):
        install_patches(valid, invalid)
    assert owner.value == 1
    assert valid not in get_installed_patches()
