"""Strict mode changes nothing: it raises GuardError, with the diagnosis, where the job would have failed or aborted.

GPUGUARD_MODE=strict does the same for a whole process. The example breaks the C++ compiler to have a failure to show.
"""

import logging
import os
import tempfile

import torch

import gpuguard

logging.getLogger("gpuguard").setLevel(logging.ERROR)  # this program reports the diagnosis itself

with tempfile.TemporaryDirectory() as empty_cache:
    os.environ.update(CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=empty_cache)
    try:
        with gpuguard.guard(mode="strict"):
            torch.compile(lambda x: x.sin() + 1)(torch.ones(4))
    except gpuguard.GuardError as error:
        print(f"Refused {error.diagnosis.code}: {error.diagnosis.summary}\n{error.diagnosis.fix}")
