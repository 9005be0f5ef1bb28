"""One folder for each package around torch. Every other list of packages derives from this one."""

from . import (
    bitsandbytes,
    comfyui,
    ctranslate2,
    deepspeed,
    diffusers,
    flash_attn,
    flashinfer,
    groundingdino,
    lightning,
    mmcv,
    onnxruntime,
    others,
    peft,
    sageattention,
    sglang,
    torchao,
    torchaudio,
    torchcodec,
    torchvision,
    transformers,
    vllm,
    xformers,
)
from .profile import Profile

# An application comes before those that it is built on, and a companion before those that it needs.
_FOLDERS = (
    *(comfyui, vllm, sglang, diffusers, transformers, peft, lightning, deepspeed, flashinfer, ctranslate2, onnxruntime),
    *(groundingdino, mmcv),
    *(torchvision, torchaudio, torchcodec, torchao, bitsandbytes, xformers, flash_attn, sageattention),
)
PROFILES: tuple[Profile, ...] = (*others.APPLICATIONS, *(folder.PROFILE for folder in _FOLDERS), *others.PROFILES)
COMPANIONS = tuple(each.name for each in PROFILES if "builds" in each.parts)  # the planner keeps these beside torch

_BY_NAME = {name: each for each in PROFILES for name in (each.name, *each.modules[:1])}


def profile_of(name: str) -> Profile:
    """By a distribution's name or its main module's. Of an unknown package, nothing is known."""
    return _BY_NAME.get(name) or Profile(name)


def owner_of(distribution: str) -> Profile:
    """Also for a distribution that is a part or a form of another."""
    return next((each for each in PROFILES if distribution in each.other_names), profile_of(distribution))
