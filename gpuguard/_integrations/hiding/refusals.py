"""In the modes that raise GuardError, it reaches the user as itself and not inside a library's own error."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.errors import GuardError
from gpuguard._core.patches import Patches


def let_through(import_utils: ModuleType, patches: Patches) -> None:
    """A library may import its models lazily, and wrap whatever that raises."""
    if not policy.allows("fallback") and hasattr(import_utils, "_LazyModule"):
        patches.wrap(import_utils._LazyModule, "__getattr__", _unwrapping)


def _unwrapping(get: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    def __getattr__(module: Any, name: str) -> Any:
        try:
            return get(module, name)
        except Exception as error:
            refusal = error.__cause__
            if not isinstance(refusal, GuardError):
                raise
        raise refusal

    return __getattr__
