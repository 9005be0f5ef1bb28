"""What the messages of the attention guards share."""

import torch

from gpuguard._core.record import Diagnosis

from .backends import gpu_arch


def describe(code: str, summary: str, fix: str | None = None, **evidence: str | None) -> Diagnosis:
    from gpuguard._diagnosis import catalogue

    return catalogue.describe(code, summary=summary, fix=fix, severity=None, torch=torch.__version__, **evidence)


def name_device(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type.upper()
    return f"{torch.cuda.get_device_name(device)} (sm_{gpu_arch(device)})"


def is_the_programs_own(error: Exception) -> bool:
    """Out of memory, a device assert, or one of torch's own signals, such as the end of a checkpoint's second run."""
    from gpuguard._diagnosis import exceptions

    return type(error).__module__.partition(".")[0] == "torch" or exceptions.is_the_programs_own(error)
