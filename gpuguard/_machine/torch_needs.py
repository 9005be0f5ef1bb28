"""The CUDA libraries that torch links, and the wheels that it requires for them."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from .binaries import is_damaged
from .cuda_wheels import CUDA_LIBRARY, is_findable, wheel_libraries
from .elf import Elf, read_elf
from .inventory import canonical, installed_distributions

_WHEEL_WORDS = {"cudart": "runtime", "cublaslt": "cublas", "nvtoolsext": "nvtx"}
_LINKED = re.compile(f"{CUDA_LIBRARY.pattern}|libnvToolsExt.*")


class Unloadable(NamedTuple):
    why: str
    library: str
    requirement: str | None  # of the wheel that torch wants it from


def find_unloadable(torch: Path) -> list[Unloadable]:
    """The libraries for want of which `import torch` fails. On Windows they lie in torch's own folder."""
    users = list(filter(None, (read_elf(torch / "lib" / name) for name in ("libtorch_cuda.so", "libtorch_cpu.so"))))
    wheels, seen, reasons = wheel_libraries() if users else {}, set(), {}
    for user in users:
        for name in filter(_LINKED.fullmatch, user.needed):
            near = (folder / name for folder in user.folders if (folder / name).exists())
            if name in seen:
                continue
            seen.add(name)
            if (path := next(near, None) or wheels.get(name)) is None:
                if not is_findable(name):
                    reasons[name] = "is not installed"
            elif (library := read_elf(path)) is None:
                if is_damaged(path):
                    reasons[name] = "is damaged"
            else:
                users.append(library)
                if name.startswith("libnccl") and (symbol := _lacked_by_nccl(library, user)):
                    reasons[name] = f"is of another release, and lacks {symbol}"
    pins = cuda_pins() if reasons else {}
    return [Unloadable(why, name, _wheel_of(name, pins)) for name, why in reasons.items()]


def _lacked_by_nccl(nccl: Elf, user: Elf) -> str | None:
    """Every NCCL has the same file name, so JAX's or XGBoost's can overwrite torch's, and each adds functions."""
    return next((symbol for symbol in user.undefined("nccl") if not nccl.defines(symbol)), None)


def cuda_pins() -> dict[str, str]:
    """torch's requirement of each CUDA wheel. From 2.11 most come through the extras of cuda-toolkit."""
    return dict(_cuda_requirements("torch", ()))


def _cuda_requirements(name: str, extras: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    distribution = installed_distributions().get(name)
    wanted = (
        distribution.requirements_here(lambda name: name.startswith(("nvidia-", "cuda-")), extras)
        if distribution
        else ()
    )
    for requirement in wanted:
        if (needed := canonical(requirement.name)).startswith("nvidia-"):
            yield needed, f"{needed}{requirement.specifier}"
        elif requirement.extras and name == "torch":
            yield from _cuda_requirements(needed, tuple(requirement.extras))


def _wheel_of(library: str, pins: Mapping[str, str]) -> str | None:
    stem = re.split(r"[._]", library.lower().removeprefix("lib"))[0]
    return next((pin for name, pin in pins.items() if _WHEEL_WORDS.get(stem, stem) in name.split("-")), None)
