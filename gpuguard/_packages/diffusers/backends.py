"""diffusers' attention backends that need a package which is absent, or too old for it."""

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from gpuguard._attention.library import Library
from gpuguard._attention.package_faults import announce
from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import Patches
from gpuguard._core.record import Diagnosis

_CHECK = "_check_attention_backend_requirements"


def serve(
    dispatch: ModuleType,
    patches: Patches,
    library: Library,
    functions: Mapping[str, Callable[..., Any]],
    backends: tuple[str, ...],
) -> None:
    """diffusers leaves None for each function that it could not import. Its own look-ups still say that it could not.

    They are set now, as DIFFUSERS_ATTN_BACKEND and `backend=` choose a backend without any check.
    """
    missing = [name for name in functions if vars(dispatch).get(name, ...) is None]
    if not missing or not library.unusable:
        return
    for name in missing:
        patches.set(dispatch, name, functions[name])
    if _CHECK in vars(dispatch):
        patches.wrap(dispatch, _CHECK, functools.partial(_guard_check, library.site, library.unusable, backends))


def _guard_check(
    site: str, why: Callable[[], Diagnosis], backends: tuple[str, ...], check: Callable[..., Any]
) -> Callable[..., Any]:
    chosen = Parameter(check, "backend", 0)

    @functools.wraps(check)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return check(*args, **kwargs)
        except RuntimeError as error:
            with contained(site, "serving a backend of diffusers"):
                if policy.is_guarded(site) and (backend := chosen.value(args, kwargs)).value in backends:
                    where = f"diffusers' attention backend {backend.value}"
                    announce(why(), site, where, "the backend runs on torch's own attention", error)
                    return None
            raise

    return guarded
