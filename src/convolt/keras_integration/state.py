"""Whether Convolt is enabled. Every wrapper reads this, and `lifecycle.py` writes it."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary


@dataclass
class IntegrationState:
    is_enabled: bool = False
    has_diagnostics: bool = True
    is_configured: bool = False
    """Whether `enable` or `disable` has been called."""
    enabled_at_compile: WeakKeyDictionary[Any, bool] = field(default_factory=WeakKeyDictionary)

    def is_enabled_for_model(self, model: Any) -> bool:
        """A compiled model keeps the setting that it was compiled under."""
        return self.enabled_at_compile.get(model, self.is_enabled)


integration = IntegrationState()
