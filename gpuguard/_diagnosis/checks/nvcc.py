"""Pure rules: nvcc against torch, the cards and the host compiler, for a package that builds CUDA code at run time."""

from collections.abc import Iterator, Sequence
from typing import Any

from gpuguard._compat.toolkits import Release, first_toolkit, last_toolkit, nvcc_wheels
from gpuguard._core.fixes import Install, Manual, Note, Run, SetVariable, Step, one_of
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.commands import Shell
from gpuguard._machine.companions import Package
from gpuguard._machine.gpus import Gpu
from gpuguard._machine.nvcc import HostCompiler, Nvcc
from gpuguard._machine.packages import installed_version
from gpuguard._machine.toolkits import conda_for_nvcc, wheel_toolkits
from gpuguard._machine.torch_build import TorchBuild
from gpuguard._packages import profile_of

_FIRST_WITH_TEMPLATE_STUB_FLAG = Release(12, 8)  # the first to take -static-global-template-stub


def diagnose_missing_nvcc(
    builder: Package,
    torch: TorchBuild,
    shell: Shell,
    nvcc: Nvcc | None = None,
    fitting: Nvcc | None = None,
) -> Diagnosis:
    assert torch.cuda is not None
    lack = f"{nvcc.variable or 'PATH'} leads to no nvcc that runs" if nvcc else "there is no nvcc"
    summary = f"{builder.name} {builder.version}".strip() + f" builds CUDA code at run time, and {lack}."
    return _needing_toolkit("nvcc-missing", summary, torch.cuda, fitting, [builder], shell, nvcc=nvcc and nvcc.path)


def find_nvcc_faults(
    builders: Sequence[Package],
    nvcc: Nvcc | None,
    toolkits: Sequence[Nvcc],
    torch: TorchBuild,
    gpus: Sequence[Gpu],
    shell: Shell,
) -> Iterator[Diagnosis]:
    if not builders or torch.cuda is None:
        return
    if nvcc is None or nvcc.cuda is None:
        builder = max(builders, key=lambda each: bool(profile_of(each.name).needs_nvcc))
        yield diagnose_missing_nvcc(builder, torch, shell, nvcc, fitting_toolkit(toolkits, torch, gpus, builders))
        return
    users = ", ".join(f"{builder.name} {builder.version}".strip() for builder in builders)
    if why := _why_unfit(nvcc.cuda, builders, torch.cuda, gpus):
        # A torch may run on a card that its own toolkit cannot name, such as sm_121 under CUDA 12.8.
        wanted = max([torch.cuda, *(_least_for(gpu, builders) for gpu in gpus)])
        fitting, summary = fitting_toolkit(toolkits, torch, gpus, builders), f"nvcc {nvcc.cuda} {why}."
        yield _needing_toolkit(
            "nvcc-version-mismatch", summary, wanted, fitting, builders, shell, nvcc=nvcc.path, builds=users
        )
    elif nvcc.host and nvcc.host.version > nvcc.host.newest_accepted:
        summary = (
            f"nvcc {nvcc.cuda} takes {nvcc.host.name} up to {nvcc.host.newest_accepted}, and finds {nvcc.host.version}."
        )
        fix = shell.fix(*_use_older_compiler(nvcc.host))
        yield describe("nvcc-version-mismatch", summary=summary, fix=fix, nvcc=nvcc.path, builds=users)


def fitting_toolkit(
    toolkits: Sequence[Nvcc], torch: TorchBuild, gpus: Sequence[Gpu], builders: Sequence[Package] = ()
) -> Nvcc | None:
    """The one nearest to torch's own release."""
    cuda = torch.cuda or Release(0, 0)
    fitting = [each for each in toolkits if each.cuda and not _why_unfit(each.cuda, builders, cuda, gpus)]
    return min(fitting, key=lambda each: abs((each.cuda or cuda).minor - cuda.minor), default=None)


def _why_unfit(nvcc: Release, builders: Sequence[Package], torch: Release, gpus: Sequence[Gpu]) -> str | None:
    for gpu in gpus:
        if nvcc < _least_for(gpu, builders):
            return f"is too old for {gpu}, which needs {_least_for(gpu, builders)}"
        if nvcc > (last_toolkit(gpu.arch) or nvcc):
            return f"has dropped {gpu}"
    if nvcc.major != torch.major:
        return f"is of another major release than torch's CUDA {torch}"
    follower = next((each for each in builders if each.nvcc_flags_follow_torch), None)
    if follower and nvcc < _FIRST_WITH_TEMPLATE_STUB_FLAG <= torch:
        return f"lacks an option that {follower.name} passes beside torch's CUDA {torch}"
    return None


def _least_for(gpu: Gpu, builders: Sequence[Package]) -> Release:
    asked = [builder.nvcc_for_sm_12x for builder in builders if gpu.arch // 10 == 12]
    return max(filter(None, (first_toolkit(gpu.arch), *asked)), default=Release(0, 0))


def _needing_toolkit(
    code: str,
    summary: str,
    cuda: Release,
    fitting: Nvcc | None,
    builders: Sequence[Package],
    shell: Shell,
    **found: Any,
) -> Diagnosis:
    """`gpuguard fix` fetches one only for a package that is known to need it."""
    is_needed = any(profile_of(each.name).needs_nvcc for each in builders)
    steps, wheels = (
        _install_toolkit(cuda, shell),
        nvcc_wheels(cuda, has_cccl=bool(installed_version("nvidia-cuda-cccl"))),
    )
    if fitting:
        found["toolkit"] = home = fitting.path.parent.parent
        by_guard = Note("The guard builds with this toolkit by itself. Without gpuguard, a whole one is needed.")
        steps = [by_guard, *steps] if home in wheel_toolkits() else [SetVariable("CUDA_HOME", str(home))]
    elif wheels:
        steps = [one_of([Note("With gpuguard on, NVIDIA's wheels serve:"), Install(wheels, no_deps=True)], steps)]
    elif is_needed and not shell.is_windows and conda_for_nvcc(cuda):
        found["conda-forge"] = cuda
        steps = [Note("`gpuguard fix` can fetch it from conda-forge, without root. Otherwise:"), *steps]
    return describe(code, summary=summary, fix=shell.fix(*steps, is_exact=is_needed), **found)


def _install_toolkit(cuda: Release, shell: Shell) -> list[Step]:
    conda: list[Step] = [
        Note("Or, under conda:"),
        Run(("conda", "install", "-c", "conda-forge", f"cuda-toolkit={cuda}")),
    ]
    if shell.is_windows:
        home = rf"C:\Program Files\NVIDIA GPU Computing Toolkit\CUDA\v{cuda}"
        return [
            one_of([Manual(f"Install NVIDIA's CUDA Toolkit {cuda}, and then:"), SetVariable("CUDA_HOME", home)], conda)
        ]
    apt: list[Step] = [
        Note("With NVIDIA's package repository, on Debian and Ubuntu:"),
        Run(("apt-get", "install", f"cuda-toolkit-{cuda.major}-{cuda.minor}")),
        SetVariable("CUDA_HOME", f"/usr/local/cuda-{cuda}"),
    ]
    return [one_of(apt, conda)]


def _use_older_compiler(host: HostCompiler) -> list[Step]:
    newest = host.newest_accepted
    if host.name == "MSVC":
        toolset = f"14.{newest % 100 // 10}"
        return [
            Manual(f"Add the MSVC {toolset}x build tools in the Visual Studio Installer, and start the job after:"),
            Run(("vcvars64.bat", f"-vcvars_ver={toolset}")),
        ]
    return [
        Note("On Debian and Ubuntu:"),
        Run(("apt-get", "install", f"g++-{newest}")),
        SetVariable("CC", f"gcc-{newest}"),
        SetVariable("CXX", f"g++-{newest}"),
    ]
