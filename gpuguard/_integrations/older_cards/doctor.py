"""What the cards lack. A job may never ask for the products, so they are a fact and no fault."""

import os
from collections.abc import Iterator

from gpuguard._compat.attention import FIRST_FLASH
from gpuguard._compat.products import products_in_doubt
from gpuguard._compat.toolkits import Release
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.checks.findings import Doctor, Finding
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._machine.gpus import ALLOCATOR_VARIABLES, lack_memory_pools
from gpuguard._packages.profile import SITE as COMPANIONS

_WORDS = {"_scaled_mm": "fp8 products", "_grouped_mm": "grouped products"}


def _lacks_pools(machine: MachineInfo) -> bool:
    is_chosen = any("cudaMallocAsync" in os.environ.get(name, "") for name in ALLOCATOR_VARIABLES)
    return is_chosen and machine.has_usable_gpu and lack_memory_pools()


def check_allocator(machine: MachineInfo) -> Iterator[Finding]:
    if machine.packages["older_cards"]:
        yield Finding(describe("async-allocator-unsupported"), {COMPANIONS: "repaired"})


def _facts(machine: MachineInfo) -> dict[str, str]:
    archs = [gpu.arch for gpu in machine.usable_gpus]
    names = {name for arch in archs for name in products_in_doubt(Release.parse(machine.build.version), arch)}
    lacks = [words for name, words in _WORDS.items() if name in names]
    lacks += ["long bfloat16 attention"] * any(arch < FIRST_FLASH for arch in archs)
    return {"slower here": ", ".join(lacks)} if lacks else {}


DOCTOR = Doctor(COMPANIONS, [check_allocator], read=_lacks_pools, facts=_facts)
