"""How xformers is installed, read without importing it."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path

from gpuguard._compat.architectures import Target, parse_targets
from gpuguard._machine.inventory import read_text
from gpuguard._machine.packages import installed_version, package_folder, required_versions


@dataclass(frozen=True)
class XformersPackage:
    version: str
    built_for_torch: str | None = None
    has_stable_abi: bool = False
    targets: tuple[Target, ...] = ()
    operators: tuple[str, ...] = ()  # the families of its own kernels that it would pick on any card
    lacks_mslk: bool = False
    why_unloadable: str = ""  # only the doctor reads this


def read_xformers_package() -> XformersPackage | None:
    folder, version = package_folder("xformers"), installed_version("xformers")
    if not folder or not version:
        return None
    try:
        build = json.loads(read_text(folder / "cpp_lib.json"))
        torch, architectures = build["version"]["torch"], build["env"]["TORCH_CUDA_ARCH_LIST"] or ""
    except (ValueError, KeyError):
        torch, architectures = None, ""
    mslk, pin = package_folder("mslk"), required_versions("xformers", "torch")
    return XformersPackage(
        version,
        torch,
        has_stable_abi=any(clause.operator == ">=" for clause in pin or ()),
        targets=parse_targets(architectures),
        operators=_unbounded_operators(folder),
        lacks_mslk="mslk" in read_text(folder / "ops" / "__init__.py") and not (mslk and (mslk / "attention").exists()),
    )


def _unbounded_operators(folder: Path) -> tuple[str, ...]:
    def source(module: str) -> str:
        return read_text(folder / "ops" / "fmha" / f"{module}.py")

    has_flash_3 = any(folder.glob("_C_flashattention3.*")) or any(folder.glob("flash_attn_3/_C.*"))
    prefers_flash_3 = has_flash_3 and re.search(r"(?m)^_USE_FLASH_ATTENTION_3 = True", source("dispatch"))
    found = {
        "fa3": prefers_flash_3 and "CUDA_MAXIMUM_COMPUTE_CAPABILITY" not in source("flash3"),
        "flshatt": any(folder.glob("_C_flashattention.*")),
        "cutlass": 'NAME = "cutlassF"' in source("cutlass"),  # later ones are torch's own, "cutlassF-pt"
    }
    return tuple(name for name, is_there in found.items() if is_there)
