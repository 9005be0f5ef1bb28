"""Steps that several causes share. They use the log's own torch where it shows one, and an example otherwise."""

import functools
import re
from collections.abc import Sequence

from gpuguard._compat.builds import INDEX, release_of, releases
from gpuguard._compat.companions import STACK, builds_of, companion_install, release_misfit
from gpuguard._compat.install import InstallConstraints
from gpuguard._compat.toolkits import Release, cuda_of
from gpuguard._compat.wheels import triton_windows_requirement
from gpuguard._core.fixes import Install, Manual, Note, Run, SetVariable, Step
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.checks.torch_fixes import install_steps
from gpuguard._diagnosis.commands import Advice, Shell
from gpuguard._machine.packages import installed_version, required_versions
from gpuguard._packages import COMPANIONS, PROFILES, profile_of

from .entries import Evidence

EXAMPLE_TORCH = "2.9.1"
ASK_THE_DOCTOR = Note("`gpuguard doctor`, run in that environment, prints the command for its own versions.")
WITHOUT_COMPILE = (Note("Run without torch.compile:"), SetVariable("TORCHDYNAMO_DISABLE", "1"))
INSTALL_VC_RUNTIME = Run(("winget", "install", "--exact", "--id", "Microsoft.VCRedist.2015+.x64"))
_PUBLISHED = re.compile(r"2\.\d{1,2}\.\d(?:\+(?:cpu|cu\d{3}))?")
_OLDEST_LISTED = Release(2, 4)
_USUAL_PYTHON = Release(3, 12)


def own_fix(package: str | None, topic: str, evidence: Evidence, shell: Shell) -> Advice:
    """What the package's own `causes` module advises. A topic is a code, or one case of a code."""
    fix = getattr(profile_of(package or "").part("causes"), "FIXES", {}).get(topic, ())
    advice: Advice = fix(evidence, shell) if callable(fix) else fix
    return advice


def package_of(evidence: Evidence) -> str | None:
    """The one that is named, or else an application that has a compiled part of its own."""
    applications = (each.name for each in PROFILES if each.compiled and each.title == evidence.get("application"))
    return evidence.get("package") or next(applications, None)


def the_torch(evidence: Evidence) -> str:
    return f"torch {torch_of(evidence)}" if torch_of(evidence) else "the installed torch"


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
    return builds_of(name).release_for(torch)


@functools.cache
def _pairs(name: str) -> Note:
    newest = {Release.parse(row.torch): row.torch for row in releases() if Release.parse(row.torch) >= _OLDEST_LISTED}
    pairs = ", ".join(f"{torch}: {release}" for torch in newest.values() if (release := _version_for(name, torch)))
    return Note(f"The {name} for each torch is {pairs}.")


def install_for_torch(package: str, evidence: Evidence, shell: Shell) -> Advice:
    """The release of a companion that goes with torch. Empty: the tables do not know the package."""
    torch = torch_of(evidence)
    version, platform = f"{EXAMPLE_TORCH}+cu128", "windows" if shell.is_windows else "linux"
    # On Windows a torch that is named without its variant would be taken for the CPU build.
    if torch and ("+" in torch or not shell.is_windows) and (install := companion_install(package, torch, platform)):
        return [Note(f"Install the {package} that goes with torch {torch}:"), install]
    if (install := companion_install(package, version, platform)) is None:
        return ()
    example = Note(f"Install the {package} that goes with your torch; for torch {version}:")
    return [example, install, _pairs(package), ASK_THE_DOCTOR]


def is_misfit(here: MachineInfo, package: str) -> bool:
    """Whether the installed package's own metadata shows that it is for another torch."""
    version, pin = installed_version(package), required_versions(package, "torch")
    torch = here.torch and here.torch.version
    return bool(version and torch and release_misfit(package, version, torch, pin))


def replace_misfit(here: MachineInfo, evidence: Evidence) -> Advice:
    """Only for what the doctor finds too, since the message then offers `gpuguard fix`."""
    if not ((package := package_of(evidence)) and here.torch):
        return ()
    now = here.constraints
    if package in now.applications:
        return here.cure(package) if now.extensions[package].why_unloadable else ()
    is_cpu_build = profile_of(package).kernels and here.has_usable_gpu and now.companion_cudas.get(package) == ()
    is_exact = is_misfit(here, package) or is_cpu_build or evidence.get("missing") == "triton.ops"
    return here.cure(package) if is_exact and package in STACK else ()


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
    """torch with the companions that most environments have, since each of those is built for one torch."""
    platform, torch = "windows" if shell.is_windows else "linux", torch_of(evidence) or EXAMPLE_TORCH
    # As a CPU build: the plan then names torch and each of them, whichever variant is installed.
    cpu_build = torch.partition("+")[0] + "+cpu"
    companions = {name: "0" for name in COMPANIONS if builds_of(name).is_usual}
    return install_steps(
        InstallConstraints((arch,), driver, platform, _USUAL_PYTHON, cpu_build, None, companions), shell
    )


def reinstall_torch(evidence: Evidence) -> Advice:
    """Its CUDA libraries come with it, at the versions that it pins."""
    torch = torch_of(evidence) or f"{EXAMPLE_TORCH}+cu128"
    variant = torch.partition("+")[2]
    install = Install((f"torch=={torch}",), f"{INDEX}/{variant}" if variant else None, reinstall=True)
    return [install] if torch_of(evidence) else [Note(f"With your own version in the place of {torch}:"), install]


def reinstall_with_torch(application: str, evidence: Evidence, shell: Shell) -> Advice:
    why = f"{application} pins its torch, and both must be built for {evidence.get('needs', 'one CUDA')}."
    command = Run(("uv", "pip", "install", "--reinstall", application, "--torch-backend=auto"))
    return [Note(f"{why} Install them together:"), command]


def provide_or_install(title: str, needs: str, install: Step) -> Advice:
    opening = Note(f"With gpuguard on, torch's own attention can stand in for {title}:")
    provide = SetVariable("GPUGUARD_PROVIDE", profile_of(title.lower()).modules[0])
    return [opening, provide, Note(f"Or install it; it needs {needs}:"), install]


def rebuild(package: str | None, evidence: Evidence, archs: Sequence[int] = ()) -> Advice:
    """pip would otherwise reuse the wheel that it has cached."""
    torch, profile = the_torch(evidence), profile_of(package or "")
    cards = [SetVariable("TORCH_CUDA_ARCH_LIST", ";".join(f"{arch // 10}.{arch % 10}" for arch in archs))] * bool(archs)
    flags = ("pip", "install", "--force-reinstall", "--no-deps", "--no-build-isolation", "--no-cache-dir")
    if not (package and profile.has_source_in_index):
        name = package or "that package"
        words = f"Install a wheel of {name} for {torch} from where it came, or run in the folder of its source:"
        return [Manual(words), *cards, Run((*flags, "."))]
    own = profile.part("causes")
    force, usual_release = getattr(own, "BUILD_SETTINGS", ()), getattr(own, "SOURCE_RELEASE", None)
    version = evidence.get("installed", "").partition("+")[0] or usual_release
    command = Run((*flags, "--no-binary", package, f"{package}=={version}" if version else package))
    return [Manual(f"Install a wheel of {package} for {torch} and its CUDA, or build one:"), *cards, *force, command]
