"""Telling a broken driver from a machine that has no NVIDIA card."""

from pathlib import Path

from .gpus import NvmlInfo
from .inventory import read_text

PCI_BUS = Path("/sys/bus/pci/devices")

_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"


def driver_fault(nvml: NvmlInfo, bus: Path = PCI_BUS) -> str | None:
    """The code for a driver that is installed and does not answer, where there is a card for it."""
    problem = nvml.problem.lower()
    # A container started without the GPU sees the host's bus, but has no NVML library.
    if nvml.gpus or not problem or "library not found" in problem:
        return None
    if "mismatch" in problem:
        return "driver-library-mismatch"
    return "driver-unavailable" if gpus_on_bus(bus) else None


def gpus_on_bus(bus: Path = PCI_BUS) -> list[int]:
    """The PCI device IDs of NVIDIA's cards, which Linux gives without waking them. A container sees all the host's."""
    return [int(_attribute(device, "device") or "0", 16) for device in bus.glob("*") if _is_nvidia_gpu(device)]


def _is_nvidia_gpu(device: Path) -> bool:
    return _attribute(device, "vendor") == _NVIDIA and _attribute(device, "class").startswith(_DISPLAY_CONTROLLER)


def _attribute(device: Path, name: str) -> str:
    return read_text(device / name).strip()
