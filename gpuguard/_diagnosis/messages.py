"""The messages that a guard asks about by name: `messages.NO_SDPA_KERNEL.is_in(error)`.

The catalogue's patterns are built from the same phrases, so a new wording is added once. This module is light, and a
guard may import it in a healthy job.
"""

from __future__ import annotations

from .phrases import fold, search


class Message(tuple[str, ...]):
    """The phrases (see `phrases`) in which a tool says one thing."""

    def __new__(cls, *phrases: str) -> Message:
        return super().__new__(cls, phrases)

    def find(self, error: object) -> str | None:
        """The words in this error's own text that say it."""
        text = " ".join(str(error).split())
        found = search(self, fold(text))
        return text[found.start() : found.end()] if found else None

    def is_in(self, error: object) -> bool:
        return self.find(error) is not None


NO_SDPA_KERNEL = Message("No available kernel.")
NO_CUDNN_PLAN = Message("No {|valid }execution plans", "No valid engine configs")
CUDNN_LACKS_GPU = Message("cuDNN version {N} is not compatible with devices with SM")
OPERATOR_REJECTS_INPUTS = Message("not supported because")
NO_CUTLASS_KERNEL = Message("cutlass{F|B}: no kernel found to launch")
FLASH_NEEDS_OTHER_GPU = Message("FlashAttention{|2|-2|3|-3} only supports {Ampere|Turing|Hopper|Volta}")

NO_KERNEL_IMAGE = Message("no kernel image is available")
PTX_TOO_NEW_FOR_DRIVER = Message("PTX was compiled with an unsupported toolchain")
PTX_REFUSED_BY_DRIVER = Message("a PTX JIT compilation failed", "{cudaErrorInvalidPtx|CUDA_ERROR_INVALID_PTX}")
NO_PTX_COMPILER_IN_DRIVER = Message(
    "PTX JIT compiler library not found",
    "PTX JIT compilation was disabled",
    "cudaErrorJit{CompilerNotFound|CompilationDisabled}",
    "CUDA_ERROR_JIT_{COMPILER_NOT_FOUND|COMPILATION_DISABLED}",
)
NO_CODE_FOR_GPU = Message(
    *NO_KERNEL_IMAGE, *PTX_TOO_NEW_FOR_DRIVER, "invalid device function", "symbol not found", "PTX JIT"
)

FROM_A_WORKER = Message("Traceback (most recent call last)", "An exception occurred in a subprocess")
OUT_OF_SHARED_MEMORY = Message("out of resource")


NO_C_COMPILER = Message("Failed to find {C|C++} compiler")
MSVC_NOT_IN_ENGLISH = Message("MSVC with English language pack")
NAMES_LIBCUDA = Message("libcuda.so")
NAMES_LIBTRITON = Message("libtriton")
NAMES_TRITONS_EXTENSION = Message("triton._C")

# The loader and the compiler give these reasons only as text.
NOT_EXECUTABLE_HERE = Message("failed to map segment")
DISK_REFUSES = Message("No space left on device", "Read-only file system", "Disk quota exceeded")
STALE_HANDLE = Message("Stale file handle")
