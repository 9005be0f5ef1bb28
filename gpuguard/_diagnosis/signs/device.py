"""What torch, CUDA's libraries and the driver print."""

from . import Weight, sign
from .libraries import NO_KERNEL_IMAGE

SIGNS = (
    sign(
        "torch-lacks-gpu-arch",
        "with CUDA capability {arch} is not compatible with the current PyTorch installation",
        "Minimum and Maximum cuda capability supported by this version of PyTorch",
        weight=Weight.WARNING,
    ),
    sign("torch-lacks-gpu-arch", "nvrtc: error: invalid value for --gpu-architecture"),
    sign("torch-lacks-gpu-arch extension-lacks-gpu-arch attention-kernel-wrong-arch", *NO_KERNEL_IMAGE),
    sign("cpu-only-torch", "Torch not compiled with CUDA enabled", "has no attribute '_cuda_setDevice'"),
    sign(
        "cpu-only-torch driver-unavailable device-not-visible",
        "cannot find any torch accelerator",
        "No NVIDIA GPU found",
    ),
    sign("torch-dll-load-failed", "Error loading ... torch/lib/{file}' or one of its dependencies"),
    sign(
        "cuda-library-conflict",
        "Could not load library libcudnn",
        "cuDNN version incompatibility",
        "undefined symbol: {nccl|__nvJitLink}",
    ),
    sign("device-not-visible", "invalid device ordinal"),
    sign("device-not-visible driver-unavailable", "No CUDA GPUs are available"),
    sign("driver-library-mismatch driver-too-old", "forward compatibility was attempted on non supported HW"),
    sign("driver-library-mismatch", "Driver/library version mismatch"),
    sign("driver-library-mismatch driver-unavailable", "nvmlInit_v2_() INTERNAL ASSERT FAILED"),
    sign("driver-too-old", "The NVIDIA driver on your system is too old"),
    sign("driver-too-old cache-corrupt ptxas-too-old-for-gpu", "device kernel image is invalid"),
    sign("driver-unavailable", "system not yet initialized", "Found no NVIDIA driver", "0 active drivers"),
    sign("dtype-unsupported-on-gpu", "torch._scaled_mm is only supported on CUDA devices"),
    sign("dtype-unsupported-on-gpu", "CUBLAS_STATUS_{ARCH_MISMATCH|NOT_SUPPORTED} ... CUDA_R_16", needs_facts=True),
)
