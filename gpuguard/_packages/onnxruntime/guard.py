"""ONNX Runtime puts a session on the CPU, with a line in its log at most, whenever its CUDA provider does not start."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.ladder import Fault
from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import Patches
from gpuguard._machine.suspects import has_gpu

from ..profile import SITE

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_ON_THE_CPU = "the session runs ON THE CPU, which is much slower"
_PROVIDER_FAILED = re.compile(r"(CUDA|CUBLAS|CUDNN|CURAND|CUFFT) failure [^;\n]*")


def patch(sessions: ModuleType, patches: Patches) -> None:
    folder = Path(sessions.__file__ or "").parents[1]
    patches.wrap(sessions.InferenceSession, "__init__", functools.partial(_guard, folder, 3))
    patches.wrap(sessions.Session, "set_providers", functools.partial(_guard, folder, 1))


def _guard(folder: Path, position: int, start: Callable[..., Any]) -> Callable[..., Any]:
    providers, options = Parameter(start, "providers", position), Parameter(start, "provider_options", position + 1)

    @functools.wraps(start)
    def starting(*args: Any, **kwargs: Any) -> None:
        if not (_asks_for_card(providers.value(args, kwargs)) and policy.is_guarded(SITE) and has_gpu()):
            start(*args, **kwargs)
            return
        supplied, failure = None, ""
        with contained(SITE, "loading ONNX Runtime's CUDA libraries"):
            supplied = _load_libraries(folder)
        try:
            start(*args, **kwargs)
        except Exception as error:
            if not (supplied and (found := _PROVIDER_FAILED.search(str(error)))):
                raise
            failure = found[0]  # without the libraries that we loaded, it would have been on the CPU
            options.call_with(start, *providers.replaced(args, kwargs, [_CPU]), None)
        with contained(SITE, "reporting on an ONNX Runtime session"):
            _report(folder, supplied, failure, is_on_cpu=args[0].get_providers()[:1] == [_CPU])

    return starting


def _asks_for_card(asked: object) -> bool:
    entries = asked if isinstance(asked, list | tuple) else ()
    names = [each[0] if isinstance(each, tuple) and each else each for each in entries]
    return _CUDA in names and _CPU not in names[: names.index(_CUDA)]


@functools.cache
def _load_libraries(folder: Path) -> Fault | None:
    """The fault that has been mended, if any."""
    from gpuguard._integrations.cuda_libraries.preloading import load_unfound
    from gpuguard._machine.gpus import visible_gpus

    from .provider import read_provider

    provider = read_provider(folder, visible_gpus())
    return load_unfound(provider.unfound, "ONNX Runtime") if provider.may_start else None


def _report(folder: Path, supplied: Fault | None, failure: str, *, is_on_cpu: bool) -> None:
    from gpuguard._integrations.cuda_libraries.preloading import REPAIR

    if is_on_cpu:
        _fault(folder, failure).record_fallback(_ON_THE_CPU)
    elif supplied:
        supplied.record_repair(REPAIR)


@functools.cache
def _fault(folder: Path, failure: str) -> Fault:
    from gpuguard._diagnosis.checks.machine_info import MachineInfo

    from .provider import diagnose, read_provider

    machine = MachineInfo()
    return Fault(diagnose(read_provider(folder, machine.gpus), machine, failure), SITE, "onnxruntime.InferenceSession")
