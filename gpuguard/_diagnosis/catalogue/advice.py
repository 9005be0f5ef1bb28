"""Steps that several causes share. They use the log's own torch where it shows one, and an example otherwise."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpuguard._compat.builds import INDEX, release_of, releases
from gpuguard._compat.companions import cuda_of, fitting_release, release_misfit
from gpuguard._compat.install import InstallConstraints
from gpuguard._compat.toolkits import Release
from gpuguard._compat.wheels import STACK, companion_install, triton_windows_requirement
from gpuguard._core.fixes import Install, Manual, Note, Run, SetVariable
from gpuguard._diagnosis.checks.torch_fixes import install_steps
from gpuguard._diagnosis.commands import Advice, Shell
from gpuguard._machine.packages import installed_version, required_versions

from .entries import Evidence

if TYPE_CHECKING:
    from gpuguard._diagnosis.this_machine import ThisMachine

EXAMPLE_TORCH = "2.9.1"
ASK_THE_DOCTOR = Note("`gpuguard doctor`, run in that environment, prints the command for its own versions.")
WITHOUT_COMPILE = (Note("Run without torch.compile:"), SetVariable("TORCHDYNAMO_DISABLE", "1"))
INSTALL_VC_RUNTIME = Run(("winget", "install", "--exact", "--id", "Microsoft.VCRedist.2015+.x64"))
_PUBLISHED = re.compile(r"2\.\d{1,2}\.\d(?:\+(?:cpu|cu\d{3}))?")
_FLASH_ATTN = "2.8.3"
# Of any other extension, the index may lack the source, or have an unrelated project by that name, as for nunchaku.
_SOURCE_IN_THE_INDEX = (
    *("flash-attn", "causal-conv1d", "mamba-ssm", "deepspeed", "mmcv", "gsplat", "natten"),
    *("torch-scatter", "torch-sparse", "torch-cluster", "torch-spline-conv"),
)
_OLDEST_LISTED = Release(2, 4)
_USUAL_PYTHON = Release(3, 12)


def torch_of(evidence: Evidence) -> str | None:
    """The version, if it is a published one: nothing else from a log goes into a command."""
    version = evidence.get("torch", "").lower()
    return version if _PUBLISHED.fullmatch(version) and release_of(version) else None


def cuda_of_torch(evidence: Evidence) -> Release | None:
    version = torch_of(evidence)
    release = release_of(version) if version else None
    return cuda_of(version if "+" in version else f"+{release.default}") if version and release else None


def arch_of(evidence: Evidence) -> int | None:
    digits = re.sub(r"\D", "", evidence.get("arch") or evidence.get("capability", ""))
    return int(digits) if digits else None


def _version_for(name: str, torch: str) -> str | None:
    if name.startswith("triton"):
        release = release_of(torch)
        return (release.triton if name == "triton" else release.triton_windows) if release else None
    return fitting_release(name, torch)


@functools.cache
def _pairs(name: str) -> Note:
    newest = {Release.parse(row.torch): row.torch for row in releases() if Release.parse(row.torch) >= _OLDEST_LISTED}
    pairs = ", ".join(f"{torch}: {release}" for torch in newest.values() if (release := _version_for(name, torch)))
    return Note(f"The {name} for each torch is {pairs}.")


def install_for_torch(package: str, evidence: Evidence, shell: Shell) -> Advice:
    """The release of torchvision and the like that goes with torch. Empty: the tables do not know the package."""
    torch = torch_of(evidence)
    version, platform = f"{EXAMPLE_TORCH}+cu128", "windows" if shell.is_windows else "linux"
    # On Windows a torch that is named without its variant would be taken for the CPU build.
    if torch and ("+" in torch or not shell.is_windows) and (install := companion_install(package, torch, platform)):
        return [Note(f"Install the {package} that goes with torch {torch}:"), install]
    if (install := companion_install(package, version, platform)) is None:
        return ()
    example = Note(f"Install the {package} that goes with your torch; for torch {version}:")
    return [example, install, _pairs(package), ASK_THE_DOCTOR]


def is_misfit(here: ThisMachine, package: str) -> bool:
    """Whether the installed package's own metadata shows that it is for another torch."""
    version, pin = installed_version(package), required_versions(package, "torch")
    torch = here.torch and here.torch.torch.version
    return bool(version and torch and release_misfit(package, version, torch, pin.specifier if pin else None))


def replace_misfit(here: ThisMachine, evidence: Evidence) -> Advice:
    """Only for what the doctor finds too, since the message then offers `gpuguard fix`."""
    package, facts = evidence.get("package") or evidence.get("application", "").lower(), here.torch
    if not (package and facts):
        return ()
    now = facts.constraints
    if package in now.applications:
        return facts.cure(package) if now.extensions[package].why_unloadable else ()
    is_cpu_build = package == "torchvision" and facts.usable and now.companion_cudas.get(package) == ()
    is_exact = is_misfit(here, package) or is_cpu_build or evidence.get("missing") == "triton.ops"
    return facts.cure(package) if is_exact and package in STACK else ()


def triton_for_torch(evidence: Evidence, shell: Shell, *, reinstall: bool = False) -> Advice:
    name = "triton-windows" if shell.is_windows else "triton"

    def install(torch: str) -> Install:
        version = _version_for(name, torch) or ""
        requirement = triton_windows_requirement(version) if shell.is_windows else f"triton=={version}"
        return Install((requirement,), reinstall=reinstall)

    if (torch := torch_of(evidence)) and _version_for(name, torch):
        return [Note(f"Install the Triton that goes with torch {torch}:"), install(torch)]
    example = Note(f"Install the Triton that goes with your torch; for torch {EXAMPLE_TORCH}:")
    return [example, install(EXAMPLE_TORCH), _pairs(name), ASK_THE_DOCTOR]


def torch_for_gpu(arch: int, evidence: Evidence, shell: Shell, driver: Release | None = None) -> Advice:
    """torch with the two companions that most environments have, since each of those is built for one torch."""
    platform, torch = "windows" if shell.is_windows else "linux", torch_of(evidence) or EXAMPLE_TORCH
    # As a CPU build: the plan then names torch and both companions, whichever variant is installed.
    cpu_build = torch.partition("+")[0] + "+cpu"
    companions = {"torchvision": "0", "torchaudio": "0"}
    return install_steps(
        InstallConstraints((arch,), driver, platform, _USUAL_PYTHON, cpu_build, None, companions), shell
    )


def reinstall_torch(evidence: Evidence) -> Advice:
    """Its CUDA libraries come with it, at the versions that it pins."""
    torch = torch_of(evidence) or f"{EXAMPLE_TORCH}+cu128"
    variant = torch.partition("+")[2]
    install = Install((f"torch=={torch}",), f"{INDEX}/{variant}" if variant else None, reinstall=True)
    return [install] if torch_of(evidence) else [Note(f"With your own version in the place of {torch}:"), install]


def rebuild(package: str | None, evidence: Evidence, archs: Sequence[int] = ()) -> Advice:
    """pip would otherwise reuse the wheel that it has cached, and flash-attn's build would download one."""
    torch = f"torch {torch_of(evidence)}" if torch_of(evidence) else "the installed torch"
    cards = [SetVariable("TORCH_CUDA_ARCH_LIST", ";".join(f"{arch // 10}.{arch % 10}" for arch in archs))] * bool(archs)
    flags = ("pip", "install", "--force-reinstall", "--no-deps", "--no-build-isolation", "--no-cache-dir")
    if package not in _SOURCE_IN_THE_INDEX:
        name = package or "that package"
        words = f"Install a wheel of {name} for {torch} from where it came, or run in the folder of its source:"
        return [Manual(words), *cards, Run((*flags, "."))]
    force = [SetVariable("FLASH_ATTENTION_FORCE_BUILD", "TRUE")] if package == "flash-attn" else []
    version = evidence.get("installed", "").partition("+")[0] or (_FLASH_ATTN if package == "flash-attn" else None)
    command = Run((*flags, "--no-binary", package, f"{package}=={version}" if version else package))
    return [Manual(f"Install a wheel of {package} for {torch} and its CUDA, or build one:"), *cards, *force, command]
