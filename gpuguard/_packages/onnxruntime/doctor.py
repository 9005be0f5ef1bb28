"""Whether a session of ONNX Runtime that asks for the card will get it."""

from collections.abc import Iterator

from gpuguard._diagnosis.checks.findings import Doctor, Finding
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._integrations.cuda_libraries.doctor import unfound_finding
from gpuguard._machine.packages import installed_version, package_folder

from ..profile import SITE
from .provider import GPU_BUILD, Provider, diagnose, read_provider


def _read(machine: MachineInfo) -> Provider | None:
    """The CPU build alone is the user's choice."""
    folder = package_folder("onnxruntime")
    return read_provider(folder, machine.gpus) if folder and machine.gpus and installed_version(GPU_BUILD) else None


def check_provider(machine: MachineInfo) -> Iterator[Finding]:
    provider: Provider = machine.packages["onnxruntime"] or Provider(True)
    if not provider.may_start:
        yield Finding(diagnose(provider, machine), {SITE: "falls back"})
    elif provider.unfound and not machine.torch:  # torch's import loads them, and most jobs begin with that
        yield unfound_finding(provider.unfound, "ONNX Runtime", machine)


DOCTOR = Doctor(SITE, [check_provider], read=_read)
