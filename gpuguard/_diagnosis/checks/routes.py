"""Choosing another route from a Triton kernel to code that the card runs."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain as concatenate

from gpuguard._compat import toolkits
from gpuguard._compat.toolkits import Release
from gpuguard._machine.ptxas import Ptxas

from .toolchain import Toolchain

# The newest architecture that Triton does not give an `a` target, whose PTX would run on no later card.
PORTABLE_ARCH = 89

_DIAGNOSTIC_FLAGS = ("-lineinfo", "-suppress-debug-info", "-g", "-v")
_FIRST_PTX_OF_CUDA_13 = Release(9, 0)


@dataclass(frozen=True)
class Route:
    gpu_arch: int
    ptx_arch: int
    ptx_version: Release
    ptxas: Ptxas | None  # None: the driver assembles the PTX when it loads it
    how: str

    @property
    def cache_tag(self) -> str:
        """Keeps what this route compiles apart from what an unguarded run would compile."""
        return f"gpuguard-{self.gpu_arch}-{self.ptx_arch}-{self.ptx_version}-{self.ptxas and self.ptxas.cuda}"


def choose_route(chain: Toolchain, others: Iterable[Ptxas]) -> Route | None:
    return next(list_routes(chain, others), None)


def list_routes(chain: Toolchain, others: Iterable[Ptxas]) -> Iterator[Route]:
    """Triton's own ptxas if it fits the card and the driver, then the others that do, then the driver.

    A kernel may use instructions that one route's PTX version lacks, so each later route has a higher version.
    """
    ptx_arch, reached = PORTABLE_ARCH if chain.why_gpu_is_unknown else chain.arch, Release(0, 0)
    if chain.why_gpu_is_unknown:
        target, speed = f" for sm_{ptx_arch}", "the compiled kernel runs, without the card's newest instructions"
    else:
        target, speed = "", "the compiled kernel runs at full speed"
    for ptxas in concatenate([chain.ptxas] if chain.ptxas else [], others):
        if ptxas.newest_ptx > reached and chain.fits(ptxas):
            reached = ptxas.newest_ptx
            assembler = "" if ptxas == chain.ptxas else f" and assembling it with {ptxas.path} (CUDA {ptxas.cuda})"
            how = f"repaired by writing PTX {reached}{target}{assembler}; {speed}"
            yield Route(chain.arch, ptx_arch, reached, ptxas, how)
    if (version := _drivers_ptx(chain, ptx_arch)) and version > reached:
        how = f"repaired by writing PTX {version}{target} and letting the driver assemble it; {speed}"
        yield Route(chain.arch, ptx_arch, version, None, how)


def _drivers_ptx(chain: Toolchain, ptx_arch: int) -> Release | None:
    """None where the driver cannot take the place of ptxas."""
    if chain.driver is None or os.environ.get("CUDA_DISABLE_PTX_JIT") == "1":
        return None
    version, needed = toolkits.newest_ptx_for_driver(chain.driver.cuda), toolkits.first_ptx(ptx_arch)
    # Triton's `a` targets came with PTX 8.0.
    knows_target = needed and version >= needed and (ptx_arch <= PORTABLE_ARCH or version.major >= 8)
    return version if knows_target and not flags_lost_on_driver(chain.triton.ptxas_flags, version) else None


def flags_lost_on_driver(flags: Iterable[str], ptx_version: Release) -> list[str]:
    """Those of Triton's flags that could change a kernel's results. The driver is given none."""
    # Triton passes --regAllocOptLevel to get round a bug in ptxas 13, which a driver for CUDA 13 would share.
    harmless = _DIAGNOSTIC_FLAGS if ptx_version >= _FIRST_PTX_OF_CUDA_13 else (*_DIAGNOSTIC_FLAGS, "--regAllocOptLevel")
    return [flag for flag in flags if flag.partition("=")[0] not in harmless]
