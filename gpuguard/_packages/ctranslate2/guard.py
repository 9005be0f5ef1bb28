"""CTranslate2, the engine of faster-whisper, opens cuBLAS and cuDNN by name once a model runs on the card."""

import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.patches import Patches
from gpuguard._machine.cuda_wheels import is_findable, libraries_in, search_path, wheel_libraries
from gpuguard._packages.profile import SITE

_MODELS = ("Translator", "Generator", "Encoder", "Whisper", "Wav2Vec2", "Wav2Vec2Bert")
_CUDNN_PARTS = {8: ("ops_infer", "cnn_infer"), 9: ("graph", "ops", "cnn")}


def needed_libraries(folder: Path, version: str) -> list[str]:
    """A wheel that uses cuDNN bundles its front, and none of its parts."""
    cuda = 11 if re.match(r"[0-3]\.", version) else 12
    bundled = " ".join(
        path.name for path in (*folder.glob("cudnn*"), *folder.parent.glob("ctranslate2.libs/libcudnn*"))
    )
    cudnn = int(found[1]) if (found := re.search(r"(?:64_|\.so\.)([89])", bundled)) else 0
    names = [("cublas", cuda), *((f"cudnn_{part}", cudnn) for part in _CUDNN_PARTS.get(cudnn, ()))]
    return [f"{name}64_{major}.dll" if sys.platform == "win32" else f"lib{name}.so.{major}" for name, major in names]


def out_of_reach(names: list[str], wheels: Mapping[str, Path]) -> list[Path]:
    """The wheels' libraries that the loader would not find. On Windows also those that another cuDNN on PATH shadows:
    it would serve the whole process, and torch's import then fails."""
    others = libraries_in(search_path()) if sys.platform == "win32" else {}

    def is_shadowed(name: str) -> bool:
        return "cudnn" in name and name in others and others[name].stat().st_size != wheels[name].stat().st_size

    return [wheels[name] for name in names if name in wheels and (not is_findable(name) or is_shadowed(name))]


def patch(ctranslate2: ModuleType, patches: Patches) -> None:
    extension = sys.modules.get("ctranslate2._ext")
    for name in _MODELS:
        if model := getattr(extension, name, None):
            patches.wrap(model, "__init__", lambda create: _loading_first(create, ctranslate2))


def _loading_first(create: Callable[..., None], ctranslate2: ModuleType) -> Callable[..., None]:
    def __init__(model: Any, /, *args: Any, **kwargs: Any) -> None:
        device = args[1] if len(args) > 1 else kwargs.get("device", "cpu")
        if device != "cpu" and policy.is_guarded(SITE):
            with contained(SITE, "loading CTranslate2's CUDA libraries"):
                _load_libraries(ctranslate2)
        create(model, *args, **kwargs)

    __init__.__doc__ = create.__doc__
    return __init__


def _load_libraries(ctranslate2: ModuleType) -> None:
    from gpuguard._integrations.cuda_libraries.preloading import REPAIR, load_unfound
    from gpuguard._machine.gpus import visible_gpus

    names = needed_libraries(Path(ctranslate2.__path__[0]), ctranslate2.__version__)
    libraries = out_of_reach(names, wheel_libraries())
    if fault := libraries and visible_gpus() and load_unfound(libraries, "CTranslate2"):
        fault.record_repair(REPAIR)
