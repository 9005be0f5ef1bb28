"""The installed torch, read from its own contents and without importing it."""

import contextlib
import functools
import re
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from gpuguard._compat.architectures import Target, parse_targets
from gpuguard._compat.toolkits import Release

from .binaries import is_damaged
from .inventory import read_text

_LIBRARIES = ("_C.*.so", "_C.*.pyd", "lib/lib*.so", "lib/c10*.dll", "lib/torch*.dll")


@dataclass(frozen=True)
class TorchBuild:
    version: str  # "2.8.0+cu128"
    cuda: Release | None
    targets: tuple[Target, ...] = ()  # empty: unknown
    other_gpu: str = ""  # "hip" or "xpu", in a build for another maker's cards


def _build(settings: dict[str, str], folder: Path) -> TorchBuild:
    cuda = Release.parse(settings["cuda"]) if settings.get("cuda") else None
    other_gpu = next((name for name in ("hip", "xpu") if settings.get(name)), "")
    return TorchBuild(settings["__version__"], cuda, _targets(folder) if cuda else (), other_gpu)


def imported_build(torch: ModuleType) -> TorchBuild:
    """The build of an imported torch. Asking torch for its architectures would bar CUDA in every later fork."""
    return _build(vars(torch.version), Path(torch.__path__[0]))


def read_build(folder: Path) -> TorchBuild | None:
    """The build in this package folder. None: it holds no whole torch."""
    settings = dict(re.findall(r"""(?m)^(\w+)\b[^=\n]*= *['"](\d[^'"]*)['"]""", read_text(folder / "version.py")))
    return _build(settings, folder) if re.match(r"\d+\.\d+", settings.get("__version__", "")) else None


@functools.cache
def _targets(folder: Path) -> tuple[Target, ...]:
    nvcc_flags = read_text(folder / "include" / "ATen" / "cuda" / "CUDAConfig.h")
    return parse_targets(" ".join(re.findall(r"code=(\w+)", nvcc_flags)) or _compiled_in_targets(folder))


def _compiled_in_targets(folder: Path) -> str:
    """Slim images drop the headers. This is the text that `torch.cuda.get_arch_list` splits."""
    for library in (folder / "lib" / "libtorch_python.so", folder / "lib" / "torch_python.dll"):
        with contextlib.suppress(OSError):
            if flags := re.search(rb"sm_\d+[af]?(?: (?:sm|compute)_\d+[af]?)+\0", library.read_bytes()):
                return flags[0][:-1].decode()
    return ""


def first_damaged_library(folder: Path) -> Path | None:
    libraries = [path for pattern in _LIBRARIES for path in folder.glob(pattern)]
    return next(filter(is_damaged, libraries), None) if libraries else folder / "_C"
