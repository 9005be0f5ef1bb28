"""The cards that a build of FlashAttention runs on, the published builds, and the advice that follows from them.

flash-attn's wheels are attached to its releases at github.com/Dao-AILab/flash-attention. The table follows that
project's publish.yml and the wheels that other projects install from there. It was last checked in December 2026.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpuguard._compat.architectures import Target, covers, parse_targets
from gpuguard._compat.attention import FIRST_FLASH, LAST_FLASH_3
from gpuguard._compat.attention_builds import BUILD, REPLACE, Stack, without_a_card
from gpuguard._compat.builds import INDEX
from gpuguard._compat.toolkits import Release
from gpuguard._core.fixes import Manual, Note, Run, Step

_RELEASES = "https://github.com/Dao-AILab/flash-attention/releases/download"
_FLASH_3_TOOLKITS = (Release(12, 6), Release(13, 0))  # on PyTorch's index, for torch 2.9 and later


class _Wheels(NamedTuple):
    version: str
    cuda: int
    torches: range  # minor releases
    pythons: range
    targets: str
    glibc: Release


_OLD_LINUX, _NEW_LINUX = Release(2, 31), Release(2, 32)
# The best first. 2.8 has wheels for torch 2.4 to 2.6 too, but those for the old C++ ABI do not load.
_FLASH_WHEELS = (
    _Wheels("2.8.3", 13, range(9, 11), range(12, 13), "8.0 9.0 10.0 12.0", _NEW_LINUX),
    _Wheels("2.8.3", 12, range(9, 10), range(12, 13), "8.0 9.0 10.0 12.0", _NEW_LINUX),
    _Wheels("2.8.3", 12, range(7, 9), range(10, 14), "8.0 9.0 10.0 12.0", _NEW_LINUX),
    _Wheels("2.8.1", 12, range(10, 11), range(12, 14), "8.0 9.0 10.0 12.0", _NEW_LINUX),
    _Wheels("2.7.4.post1", 12, range(5, 7), range(10, 14), "8.0 9.0", _OLD_LINUX),
    _Wheels("2.7.4.post1", 12, range(2, 5), range(10, 13), "8.0 9.0", _OLD_LINUX),
    _Wheels("2.7.3", 12, range(1, 2), range(10, 12), "8.0 9.0", _OLD_LINUX),
    _Wheels("2.7.3", 11, range(2, 7), range(10, 13), "8.0 9.0", _OLD_LINUX),
)


def flash_attn_wheel(stack: Stack) -> str | None:
    """The address of the official wheel that fits. None: none is published."""
    torch = Release.parse(stack.torch)
    if stack.platform != "linux" or stack.cuda is None or torch.major != 2:
        return None
    for wheels in _FLASH_WHEELS:
        fits = (
            wheels.cuda == stack.cuda.major and torch.minor in wheels.torches and stack.python.minor in wheels.pythons
        )
        runs = all(covers(parse_targets(wheels.targets), arch) for arch in stack.archs)
        if fits and runs and (stack.glibc or wheels.glibc) >= wheels.glibc:
            is_new_abi = torch.minor >= 7 or (torch.minor == 6 and stack.cuda >= Release(12, 6))
            build = f"cu{wheels.cuda}torch{torch}cxx11abi{str(is_new_abi).upper()}"
            tags = f"cp3{stack.python.minor}-cp3{stack.python.minor}-linux_x86_64"
            return f"{_RELEASES}/v{wheels.version}/flash_attn-{wheels.version}+{build}-{tags}.whl"
    return None


def why_flash_unsupported(targets: Sequence[Target], gpu: int, cuda: Release | None, *, is_flash_3: bool) -> str:
    """Why a build of FlashAttention has no kernel for this card, or "". Empty `targets` mean unknown.

    FlashAttention 3 launches its sm_90a kernels on every later card, whatever PTX it holds, and then calls `exit`.
    """
    usable = [target for target in targets if target.runs_on(gpu, cuda)]
    if is_flash_3 and gpu > LAST_FLASH_3 and all(target.is_ptx for target in usable):
        return f"has no kernel beyond sm_{LAST_FLASH_3}, and on sm_{gpu} it would end the process"
    if gpu < FIRST_FLASH and (is_flash_3 or (targets and not usable)):
        return f"needs sm_{FIRST_FLASH} or later, and this card is sm_{gpu}"
    return f"was not built for sm_{gpu}" if targets and not usable else ""


def flash_attn_steps(stack: Stack) -> list[Step]:
    """These come from no package index, so only the user runs them."""
    if steps := without_a_card("flash-attn", stack):
        return steps
    if wheel := flash_attn_wheel(stack):
        return [Note(f"Install the build for {stack}:"), Run((*REPLACE, wheel))]
    cost = f"Building it takes nvcc {stack.cuda} and an hour or more:"
    return [Note(f"No flash-attn wheel is published for {stack}. {cost}"), Run((*BUILD, "flash-attn"))]


def flash_3_steps(stack: Stack) -> list[Step]:
    if steps := without_a_card("FlashAttention 3", stack):
        return steps
    if any(arch > LAST_FLASH_3 for arch in stack.archs):
        removal = Note(f"No FlashAttention 3 is published beyond sm_{LAST_FLASH_3}. Remove it, and use flash-attn 2:")
        return [removal, Run(("pip", "uninstall", "-y", "flash-attn-3")), *flash_attn_steps(stack)]
    if stack.platform == "linux" and Release.parse(stack.torch) >= Release(2, 9) and stack.cuda:
        toolkit = next((each for each in _FLASH_3_TOOLKITS if each.major == stack.cuda.major), None)
        if toolkit:
            index = f"{INDEX}/cu{toolkit.major}{toolkit.minor}"
            return [Note(f"Install the build for {stack}:"), Run((*REPLACE, "flash-attn-3", "--index-url", index))]
    return [Manual(f"No FlashAttention 3 wheel is published for {stack}. Build the `hopper` folder of its source.")]
