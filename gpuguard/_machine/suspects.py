"""The question that `import torch` asks in every job, and so as cheaply as it can: may some card be unusable?"""

from collections.abc import Callable
from pathlib import Path

from gpuguard._compat.pci_ids import arch_of
from gpuguard._compat.toolkits import Release

from .driver import PCI_BUS, driver_fault, gpus_on_bus
from .gpus import are_all_hidden, read_driver, read_nvml, visible_gpus


def has_gpu() -> bool:
    return has_suspect_gpu(lambda arch, driver: True)


def has_suspect_gpu(is_suspect: Callable[[int, Release | None], bool], bus: Path = PCI_BUS) -> bool:
    """Put a card's architecture and the driver's CUDA to `is_suspect`, for the cards that this process can use.

    No card is opened where the bus settles it. The answer is a reason to watch for a failure, and proves none.
    """
    if are_all_hidden():
        return False
    if driver := read_driver().driver:
        archs = map(arch_of, gpus_on_bus(bus))
        verdicts = {None if arch is None else is_suspect(arch, driver.cuda) for arch in archs}
        if verdicts in ({True}, {False}):
            return True in verdicts
    nvml = read_nvml()
    if driver_fault(nvml, bus):
        return True
    suspects = {gpu.arch for gpu in nvml.gpus if is_suspect(gpu.arch, nvml.driver.cuda if nvml.driver else None)}
    return bool(suspects) and any(gpu.arch in suspects for gpu in visible_gpus())
