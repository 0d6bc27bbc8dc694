"""Patches Keras for acceleration, TensorFlow semantics, compatibility and diagnostics.

Importing this package loads neither Keras nor JAX, because `enable` must select the backend first.
"""

from convolt.keras_integration.explanation import LayerDecision, explain
from convolt.keras_integration.launcher.script_runner import run_script
from convolt.keras_integration.lifecycle import disable, enable, enable_by_default

__all__ = ["LayerDecision", "disable", "enable", "enable_by_default", "explain", "run_script"]
