"""Rewrites traced JAX programs to run on generated kernels."""

from convolt.engine.rewriter import (
    Decision,
    DecisionReason,
    accelerate,
    accelerate_update,
    list_decisions,
)
from convolt.engine.runtime.custom_call import record_kernels
from convolt.engine.self_test import start_self_test

__all__ = [
    "Decision",
    "DecisionReason",
    "accelerate",
    "accelerate_update",
    "list_decisions",
    "record_kernels",
    "start_self_test",
]
