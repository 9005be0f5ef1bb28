"""What SGLang prints, and how it is reinstalled."""

import functools

from gpuguard._diagnosis.catalogue.advice import reinstall_with_torch
from gpuguard._diagnosis.catalogue.entries import ErrorPattern

FIXES = {"extension-abi-mismatch": functools.partial(reinstall_with_torch, "sglang")}
PATTERNS = (ErrorPattern("extension-abi-mismatch", "Could not load any common_ops library"),)
