"""Whether Triton, its ptxas, the driver and one card fit together."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from gpuguard._compat import toolkits
from gpuguard._compat.toolkits import Release
from gpuguard._machine.gpus import Driver, name_gpu, read_driver, read_nvml
from gpuguard._machine.packages import package_folder
from gpuguard._machine.ptxas import Ptxas, PtxasError, inspect_ptxas, unknown_flag
from gpuguard._machine.triton_install import TritonInstall, as_published, read_triton


@dataclass(frozen=True)
class Toolchain:
    """All that compiles a Triton kernel for one architecture."""

    gpu: str
    driver: Driver | None  # None: the kernel is compiled for another machine
    triton: TritonInstall
    why_gpu_is_unknown: str | None  # to Triton's compiler
    ptxas: Ptxas | None
    ptxas_error: str = ""  # why there is no working ptxas
    ptxas_starts: bool = False

    @property
    def arch(self) -> int:
        return self.triton.arch

    def fits(self, ptxas: Ptxas) -> bool:
        """Whether this ptxas knows the card and Triton's flags, and writes code that the driver loads."""
        return self.arch in ptxas.architectures and self.driver_loads(ptxas.cuda) and not self.unknown_flag(ptxas)

    def unknown_flag(self, ptxas: Ptxas) -> str | None:
        return unknown_flag(ptxas.path, self.triton.ptxas_flags)

    def driver_loads(self, cuda: Release) -> bool:
        return self.driver is None or toolkits.driver_runs_cubins(self.driver.cuda, cuda)

    def triton_handles(self, cuda: Release, newest_ptx: Release) -> bool:
        written = self.triton.ptx_for(cuda)
        return written is not None and written <= newest_ptx


def read_toolchain(triton: TritonInstall) -> Toolchain:
    """It opens the cards only where there is a fault to describe."""
    ptxas, error, starts = None, "", False
    for path in triton.ptxas_candidates:
        try:
            ptxas, error = inspect_ptxas(path), ""
            break
        except PtxasError as failure:
            error, starts = str(failure), failure.starts
            if failure.starts or failure.hangs:  # Triton would not get as far as the next one
                break
    arch, why = triton.arch, triton.why_gpu_is_unknown()
    chain = Toolchain(f"sm_{arch}", read_driver().driver, triton, why, ptxas, error, starts)
    if find_mismatch(chain) is None:
        return chain
    nvml = read_nvml()
    return replace(chain, gpu=name_gpu(arch), driver=nvml.driver if any(g.arch == arch for g in nvml.gpus) else None)


def read_toolchains(archs: Iterable[int], version: str | None = None) -> list[Toolchain]:
    """For the Triton that `import triton` finds. Empty where there is none that can be asked.

    Given its version, a Triton that is as it was published, and fits, is not asked.
    """
    folder, chains = package_folder("triton"), []
    for arch in archs:
        published = as_published(folder, version, arch) if folder and version else None
        if published and find_mismatch(chain := read_toolchain(published)) is None:
            chains.append(chain)
        elif folder and (triton := read_triton(folder, arch)):
            chains.append(read_toolchain(triton))
    return chains


def find_mismatch(chain: Toolchain) -> tuple[str, str] | None:
    """The code and summary of the deepest fault, which is the one whose fix repairs the most."""
    ptxas, driver, triton = chain.ptxas, chain.driver, f"Triton {chain.triton.version}"
    if chain.why_gpu_is_unknown:
        summary = f"{triton} does not know {chain.gpu}; its compiler would fail, or abort the process."
        return "triton-too-old-for-gpu", summary
    if ptxas is None:
        if chain.ptxas_starts:
            return "ptxas-failed", "Triton's ptxas crashes or hangs."
        return "ptxas-missing", "Triton has no ptxas that starts."
    name = f"ptxas (CUDA {ptxas.cuda})"
    if chain.arch < min(ptxas.architectures):
        return "gpu-too-old-for-triton", f"Triton's {name} has dropped {chain.gpu}."
    if chain.arch not in ptxas.architectures:
        return "ptxas-too-old-for-gpu", f"Triton's {name} does not know {chain.gpu}."
    if (written := chain.triton.ptx_for(ptxas.cuda)) is None:
        return "toolkit-newer-than-triton", f"{triton} refuses its {name}, which is newer than any that it knows."
    if written > ptxas.newest_ptx:
        return "ptx-version-too-new", f"{triton} writes PTX {written}, but its {name} reads up to {ptxas.newest_ptx}."
    if flag := chain.unknown_flag(ptxas):
        return "ptxas-failed", f"{triton} passes {flag}, for which its {name} is too old."
    if driver and not chain.driver_loads(ptxas.cuda):
        summary = f"Driver {driver.version} (CUDA {driver.cuda}) cannot load the code that Triton's {name} writes."
        return "driver-too-old", summary
    return None
