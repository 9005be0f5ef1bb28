"""What the messages of the xformers and SDPA guards share."""

from __future__ import annotations

import torch

from .._diagnosis.record import Diagnosis
from .._fallbacks.attention.backends import card_arch


def describe(code: str, summary: str, fix: str | None = None, **evidence: str | None) -> Diagnosis:
    from .._diagnosis import catalogue  # a healthy job never loads it

    return catalogue.describe(code, summary=summary, fix=fix, severity=None, torch=torch.__version__, **evidence)


def name_device(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type.upper()
    return f"{torch.cuda.get_device_name(device)} (sm_{card_arch(device)})"
