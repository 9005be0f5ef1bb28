"""What bitsandbytes prints, and the releases that cure it."""

from gpuguard._core.fixes import Install, Note
from gpuguard._diagnosis.catalogue.entries import ErrorPattern, Weight

_UPGRADE = Install(("bitsandbytes>=0.48.2",), upgrade=True, no_deps=True)

FIXES = {
    "extension-abi-mismatch": (
        Note("bitsandbytes has a binary only for the CUDA releases of its time:"),
        _UPGRADE,
        "If the newest still lacks yours, set `BNB_CUDA_VERSION` to an earlier one of that major version, as 130.",
    ),
    "extension-lacks-gpu-arch": (_UPGRADE,),
    "triton-version-mismatch": (
        Note("Triton 3.2 dropped triton.ops, which bitsandbytes imported until 0.45.1:"),
        Install(("bitsandbytes>=0.45.1",), no_deps=True),
    ),
}
PATTERNS = (
    ErrorPattern(
        "extension-abi-mismatch",
        "{Configured CUDA binary not found at|Could not find the bitsandbytes CUDA binary at}",
        "{CUDA Setup failed despite GPU being available|Required library version not found: libbitsandbytes}",
        "Attempted to use bitsandbytes native library functionality but it's not available",
        "not available in CPU-only version of bitsandbytes",
        "libbitsandbytes_cpu.so: undefined symbol",
        "object has no attribute '{cquantize_blockwise|cdequantize_blockwise|cget_col_row_stats|cadam32bit}",
    ),
    ErrorPattern(
        "extension-abi-mismatch",
        "The installed version of bitsandbytes was compiled without GPU support",
        weight=Weight.WARNING,
    ),
)
