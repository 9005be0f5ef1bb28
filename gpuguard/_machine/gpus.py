"""The cards and the driver, read through NVML, which neither initialises CUDA nor spoils a later fork."""

import functools
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpuguard._compat.toolkits import Release

JETSON_RELEASE_FILE = "/etc/nv_tegra_release"

_NO_ATTACH = 2  # NVML_INIT_FLAG_NO_ATTACH
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_CUDA_SECONDS = 60


@dataclass(frozen=True)
class Gpu:
    index: int  # as nvidia-smi counts
    name: str
    arch: int  # 86 for sm_86
    uuid: str = ""
    may_lack_pools: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.arch})"


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: Release  # the newest CUDA that it fully supports


@dataclass(frozen=True)
class NvmlInfo:
    gpus: tuple[Gpu, ...] = ()
    driver: Driver | None = None
    problem: str = ""  # NVML's own words, when it did not answer


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _cuda_release(version: int) -> Release:
    return Release(version // 1000, version % 1000 // 10)


def _query(read: Callable[[Any], NvmlInfo], flags: int = 0) -> NvmlInfo:
    import pynvml

    try:
        pynvml.nvmlInitWithFlags(flags)
    except pynvml.NVMLError as error:
        return NvmlInfo(problem=str(error))
    try:
        return read(pynvml)
    except pynvml.NVMLError as error:
        return NvmlInfo(problem=str(error))
    finally:
        pynvml.nvmlShutdown()


def _optional(pynvml: Any, function: str, *arguments: object) -> str:
    """Jetson's NVML supports few queries, and some drivers give WSL2 a name that is not text."""
    try:
        return _text(getattr(pynvml, function)(*arguments))
    except (pynvml.NVMLError, UnicodeDecodeError):
        return ""


def _read_driver(pynvml: Any) -> NvmlInfo:
    # This is the version of the libcuda that is found, so it follows a forward-compatibility package.
    cuda = _cuda_release(pynvml.nvmlSystemGetCudaDriverVersion())
    return NvmlInfo(driver=Driver(_optional(pynvml, "nvmlSystemGetDriverVersion") or "unknown", cuda))


def _read_gpus(pynvml: Any) -> NvmlInfo:
    gpus, driver, problem = [], _read_driver(pynvml).driver, ""
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        except pynvml.NVMLError as error:  # one lost card must not hide the others
            problem = f"GPU {index}: {error}"
        else:
            name = _optional(pynvml, "nvmlDeviceGetName", handle) or f"GPU {index}"
            # Both are 0 for a card that is not virtual and, on Windows, not in TCC mode.
            modes = (
                _optional(pynvml, f"nvmlDeviceGet{each}", handle)
                for each in ("VirtualizationMode", "CurrentDriverModel")
            )
            uuid = _optional(pynvml, "nvmlDeviceGetUUID", handle)
            gpus.append(Gpu(index, name, major * 10 + minor, uuid, major < 6 or any(modes)))
    return NvmlInfo(tuple(gpus), driver, problem)


@functools.cache
def read_driver() -> NvmlInfo:
    """The driver alone. It opens no card, which without persistence mode can take seconds for each."""
    return _query(_read_driver, _NO_ATTACH)


@functools.cache
def read_nvml() -> NvmlInfo:
    """Every card in the machine, whatever CUDA_VISIBLE_DEVICES says. It opens them all: see `read_driver`."""
    found = _query(_read_gpus)
    if not found.gpus and os.path.exists(JETSON_RELEASE_FILE) and (shown := _ask_cuda(None, "PCI_BUS_ID")):
        return replace(shown, driver=found.driver or shown.driver)
    return found


@functools.cache
def _ask_cuda(visible: str | None, order: str | None) -> NvmlInfo | None:
    """The cards as CUDA numbers them under these settings. None: it shows none."""
    from .children import call_in_child

    settings = {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": order}
    finished = call_in_child(f"{__package__}.cuda_child:print_gpus", timeout=_CUDA_SECONDS, variables=settings)
    if finished.status != 0:
        return None
    answer = json.loads(finished.output.splitlines()[-1])
    gpus = tuple(Gpu(index, name, arch) for index, (name, arch) in enumerate(answer["gpus"]))
    return NvmlInfo(gpus, Driver("unknown", _cuda_release(answer["cuda"]))) if gpus else None


def are_all_hidden() -> bool:
    """Whether CUDA_VISIBLE_DEVICES hides the cards of any machine, as an empty value and -1 do."""
    return not os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip().startswith(("GPU-", "MIG-", *"0123456789"))


def visible_gpus() -> tuple[Gpu, ...]:
    """The cards that CUDA_VISIBLE_DEVICES leaves, in its order; where it is not set, all of them in NVML's."""
    setting, order = os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER")
    if setting is None:
        return read_nvml().gpus
    if are_all_hidden():
        return ()
    entries, gpus = [entry.strip() for entry in setting.split(",")], read_nvml().gpus
    is_mixed = len({gpu.arch for gpu in gpus}) > 1
    # CUDA counts the fastest card first, by a rule that NVIDIA does not publish, and NVML lists no MIG slices.
    is_ambiguous = any(entry.startswith("MIG-") or (entry.isdecimal() and order != "PCI_BUS_ID") for entry in entries)
    if not (is_mixed and is_ambiguous):
        return _select(entries, gpus)
    if shown := _ask_cuda(setting, order):
        return _identify(shown.gpus, gpus)
    return _select(entries, sorted(gpus, key=lambda gpu: -gpu.arch))


def _select(entries: list[str], gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """By CUDA's rule that the first invalid entry ends the list."""
    visible: list[Gpu] = []
    for entry in entries:
        if entry.startswith("MIG-"):  # a slice of some card, and a process gets only one
            return tuple(visible or gpus[:1])
        if entry.startswith("GPU-"):
            named = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
        else:
            named = list(gpus[int(entry) :][:1]) if entry.isdecimal() else []
        if len(named) != 1:
            break
        visible += named
    return tuple(visible)


def _identify(shown: Sequence[Gpu], gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """NVML's record of each card that CUDA showed. Which of two identical cards is taken makes no difference."""
    left, found = list(gpus), []
    for each in shown:
        if alike := [gpu for gpu in left if gpu.arch == each.arch]:
            found.append(next((gpu for gpu in alike if gpu.name == each.name), alike[0]))
            left.remove(found[-1])
    return tuple(found)


def lack_memory_pools() -> bool:
    """Whether a visible card has none. CUDA is asked, in a child, only where NVML shows a kind of card that may not."""
    from .children import call_in_child

    if not any(gpu.may_lack_pools for gpu in visible_gpus()):
        return False
    finished = call_in_child(f"{__package__}.cuda_child:print_gpus", timeout=_CUDA_SECONDS)
    return finished.status == 0 and not json.loads(finished.output.splitlines()[-1])["has_pools"]


def name_gpu(arch: int) -> str:
    """How a message names the card with this architecture."""
    return next((str(gpu) for gpu in read_nvml().gpus if gpu.arch == arch), f"sm_{arch}")
