"""Random operators draw as a function of the CUDA generator's seed and offset, and advance it."""

import hashlib
import threading

import torch

_OFFSET_STEP = 4  # torch takes only its multiples
_advancing = threading.Lock()


def host_generator(given: torch.Generator | None, device: torch.device) -> torch.Generator:
    """A generator for one call. The host's own is never touched, since another thread may be drawing from it."""
    source = torch.cuda.default_generators[device.index] if given is None else given
    if source.device.type != "cuda":
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{source.device.type}'")
    with _advancing:
        seed, offset = source.initial_seed(), source.get_offset()
        source.set_offset(offset + _OFFSET_STEP)
    # The CPU's generator keeps 32 bits of a seed. Counting up from a hash, no two calls of a job share them.
    start = int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:4], "little")
    return torch.Generator("cpu").manual_seed((start + offset // _OFFSET_STEP) % 2**32)
