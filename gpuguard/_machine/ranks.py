"""Whether this process is one of several that compute together."""

import os
import sys

from gpuguard._core.process import rank

_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def has_peers() -> bool:
    sizes = [int(size) for name in _SIZE_VARIABLES if (size := os.environ.get(name, "")).isdecimal()]
    if max(sizes) > 1 if sizes else rank() is not None:
        return True
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_world_size() > 1)
    multiprocessing = sys.modules.get("multiprocessing")
    target = multiprocessing and getattr(multiprocessing.current_process(), "_target", None)
    return getattr(target, "__module__", None) == "torch.multiprocessing.spawn"
