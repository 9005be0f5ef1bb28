"""Pure rules: nvcc against torch, the cards and the host compiler, for a package that builds CUDA code at run time."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

from gpuguard._compat.toolkits import Release, first_toolkit, last_toolkit
from gpuguard._core.fixes import Manual, Note, Run, SetVariable, Step, one_of
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis.catalogue import describe
from gpuguard._diagnosis.commands import Shell
from gpuguard._machine.companions import Package
from gpuguard._machine.gpus import Gpu
from gpuguard._machine.nvcc import HostCompiler, Nvcc
from gpuguard._machine.torch_build import TorchBuild

_FIRST_WITH_TEMPLATE_STUB_FLAG = Release(12, 8)  # the first to take -static-global-template-stub


def diagnose_missing_nvcc(
    builder: Package,
    torch: TorchBuild,
    shell: Shell,
    nvcc: Nvcc | None = None,
    toolkits: Mapping[str, PurePath] | None = None,
) -> Diagnosis:
    assert torch.cuda is not None
    lack = f"{nvcc.variable or 'PATH'} leads to no nvcc that runs" if nvcc else "there is no nvcc"
    return describe(
        "nvcc-missing",
        summary=f"{builder.name} {builder.version} builds CUDA code at run time, and {lack}.",
        fix=shell.fix(*_use_toolkit(torch.cuda, shell, toolkits or {})),
        nvcc=nvcc and nvcc.path,
    )


def find_nvcc_faults(
    builders: Sequence[Package],
    nvcc: Nvcc | None,
    toolkits: Mapping[str, PurePath],
    torch: TorchBuild,
    gpus: Sequence[Gpu],
    shell: Shell,
) -> Iterator[Diagnosis]:
    if not builders or torch.cuda is None:
        return
    if nvcc is None or nvcc.cuda is None:
        yield diagnose_missing_nvcc(builders[0], torch, shell, nvcc, toolkits)
        return
    users = ", ".join(f"{builder.name} {builder.version}" for builder in builders)
    if why := _why_unfit(nvcc.cuda, builders, torch.cuda, gpus):
        # A torch may run on a card that its own toolkit cannot name, such as sm_121 under CUDA 12.8.
        wanted = max([torch.cuda, *(_least_for(gpu, builders) for gpu in gpus)])
        steps = _use_toolkit(wanted, shell, toolkits)
    elif nvcc.host and nvcc.host.version > nvcc.host.newest_accepted:
        why = f"takes {nvcc.host.name} up to {nvcc.host.newest_accepted}, and finds {nvcc.host.version}"
        steps = _use_older_compiler(nvcc.host)
    else:
        return
    summary = f"nvcc {nvcc.cuda} {why}."
    yield describe("nvcc-version-mismatch", summary=summary, fix=shell.fix(*steps), nvcc=nvcc.path, builds=users)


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


def _use_toolkit(cuda: Release, shell: Shell, toolkits: Mapping[str, PurePath]) -> list[Step]:
    if installed := toolkits.get(f"v{cuda}" if shell.is_windows else f"cuda-{cuda}"):
        return [SetVariable("CUDA_HOME", str(installed.parent.parent))]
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
