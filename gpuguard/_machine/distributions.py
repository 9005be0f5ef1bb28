"""How Triton and xformers are installed, read without importing them."""

from __future__ import annotations

import importlib.util
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .._compat.architectures import Target, parse_targets
from .._compat.toolkits import Release
from .binaries import is_damaged, linker_version
from .packages import installed_version, package_folder, required_versions

_TRITONS = ("triton", "triton-windows", "pytorch-triton")


@dataclass(frozen=True)
class TritonPackage:
    version: str | None = None  # of what `import triton` finds; None: it finds no whole Triton
    distributions: Mapping[str, str] = field(default_factory=dict, hash=False)  # all that claim its folder
    impostor: Path | None = None  # what `import triton` finds instead
    torch_asks_for: str = ""  # on Linux, such as "==3.4.0"
    damaged_library: Path | None = None
    linked_by: Release | None = None  # MSVC's release, on Windows
    takes_long_paths: bool = False


@dataclass(frozen=True)
class XformersPackage:
    version: str
    built_for_torch: str | None = None
    has_stable_abi: bool = False
    targets: tuple[Target, ...] = ()
    operators: tuple[str, ...] = ()  # the families of its own kernels that it would pick on any card
    lacks_mslk: bool = False


def source_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def read_triton_package() -> TritonPackage:
    distributions = {name: version for name in _TRITONS if (version := installed_version(name))}
    pin = required_versions("torch", "triton") or required_versions("torch", "pytorch-triton")
    asks_for, folder = str(pin.specifier) if pin else "", package_folder("triton")
    found = folder and re.search(r"__version__ = ['\"](\d+\.\d+.*?)['\"]", source_of(folder / "__init__.py"))
    if not folder or not found:
        return TritonPackage(None, distributions, folder or _module_file("triton"), asks_for)
    libraries = [path for path in folder.glob("_C/libtriton.*") if path.suffix in (".so", ".pyd")]
    library = libraries[0] if libraries else folder / "_C" / "libtriton"
    return TritonPackage(
        found[1],
        distributions,
        torch_asks_for=asks_for,
        damaged_library=library if is_damaged(library) else None,
        linked_by=linker_version(library),
        takes_long_paths="normalize_path" in source_of(folder / "runtime" / "cache.py"),
    )


def _module_file(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # in sys.modules, without a spec
        return None
    return Path(spec.origin) if spec and spec.origin else None


def read_xformers_package() -> XformersPackage | None:
    folder, version = package_folder("xformers"), installed_version("xformers")
    if not folder or not version:
        return None
    try:
        build = json.loads(source_of(folder / "cpp_lib.json"))
        torch, architectures = build["version"]["torch"], build["env"]["TORCH_CUDA_ARCH_LIST"] or ""
    except (ValueError, KeyError):
        torch, architectures = None, ""
    mslk, pin = package_folder("mslk"), required_versions("xformers", "torch")
    return XformersPackage(
        version,
        torch,
        has_stable_abi=pin is not None and any(clause.operator == ">=" for clause in pin.specifier),
        targets=parse_targets(architectures),
        operators=_unbounded_operators(folder),
        lacks_mslk="mslk" in source_of(folder / "ops" / "__init__.py") and not (mslk and (mslk / "attention").exists()),
    )


def _unbounded_operators(folder: Path) -> tuple[str, ...]:
    def source(module: str) -> str:
        return source_of(folder / "ops" / "fmha" / f"{module}.py")

    has_flash_3 = any(folder.glob("_C_flashattention3.*")) or any(folder.glob("flash_attn_3/_C.*"))
    prefers_flash_3 = has_flash_3 and re.search(r"(?m)^_USE_FLASH_ATTENTION_3 = True", source("dispatch"))
    found = {
        "fa3": prefers_flash_3 and "CUDA_MAXIMUM_COMPUTE_CAPABILITY" not in source("flash3"),
        "flshatt": any(folder.glob("_C_flashattention.*")),
        "cutlass": 'NAME = "cutlassF"' in source("cutlass"),  # later ones are torch's own, "cutlassF-pt"
    }
    return tuple(name for name, is_there in found.items() if is_there)
