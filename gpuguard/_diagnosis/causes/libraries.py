"""Attention libraries and other compiled extensions."""

from . import Cause

CAUSES = (
    Cause(
        "attention-kernel-wrong-arch",
        "An attention library's kernel does not fit the card.",
        "FlashAttention 2 and most of SageAttention need sm_80 or later, and FlashAttention 3 runs on sm_90 alone. "
        "xformers 0.0.29 to 0.0.32 choose FlashAttention 3 on Blackwell too, where it ends the process. A kernel that "
        "only prints that it was built for another architecture computes nothing, so the results after it are wrong.",
        "the card is below sm_80, or newer than the library",
        fix=(
            "Use torch's own attention: `attn_implementation=\"sdpa\"` in transformers, or the application's switch "
            "that turns xformers, flash-attn or SageAttention off.",
            "On a card newer than the library, upgrade the library and torch together (xformers: 0.0.33 or later).",
        ),
    ),
    Cause(
        "attention-inputs-unsupported",
        "The inputs are valid, but none of the attention kernels on offer takes them.",
        "Fused kernels limit the head size, the data type, the device, and the kind and alignment of the mask. torch "
        "would use its general kernel, unless the program has turned that off.",
        "the warnings before the error name a mask, a head size, a stride or a backend that is turned off",
        fix=(
            "Use torch's scaled_dot_product_attention with all its backends on: remove `sdpa_kernel(...)` or "
            "`sdp_kernel(...)`, or add the math backend to it.",
            "If the error comes from cuDNN, call `torch.backends.cuda.enable_cudnn_sdp(False)`.",
            "xformers needs tensors on the GPU, and a bias whose rows are padded to a multiple of 8.",
        ),
    ),
    Cause(
        "xformers-dependency",
        "xformers lacks mslk, or rejects the installed flash-attn.",
        "Recent xformers keeps its attention in the mslk package, and a plain install gets an empty placeholder of "
        "that name. Earlier releases accept only a narrow range of flash-attn, and fail to import beside any other.",
        fix=(
            "If the error names flash-attn, install a version in the range that it gives, or remove it:",
            "{pip uninstall -y flash-attn}",
            "Otherwise install mslk from the PyTorch index that your torch came from.",
        ),
    ),
    Cause(
        "extension-abi-mismatch",
        "A compiled extension was built for another torch, CUDA or C library.",
        "xformers, flash-attn, SageAttention, torchvision and the like link against the internals of one torch "
        "release and one CUDA variant. Changing torch afterwards, or installing a wheel from another index, breaks "
        "them.",
        "torch itself imports and uses the card, and only the extension fails",
        fix=(
            "Reinstall the extension as built for exactly this torch, CUDA and Python. Add `--no-deps`, so that pip "
            "leaves torch alone. torchvision, torchaudio and xformers come from the same index as torch.",
            "If there is no such wheel, build it with `--no-build-isolation --no-cache-dir`.",
        ),
        linux=("If the error names GLIBC, the wheel needs a newer Linux: build it from source.",),
    ),
    Cause(
        "extension-lacks-gpu-arch",
        "An extension has no code for the card, although torch has.",
        "An extension holds code only for the architectures that it was built for, by default those of the machine "
        "that built it. Some extensions only print this error and go on, with wrong results.",
        '`torch.ones(1, device="cuda") + 1` works',
        fix=(
            "Install a newer wheel of the extension, or delete its build folder and build it again with the card's "
            "architecture in TORCH_CUDA_ARCH_LIST (8.6 for sm_86).",
        ),
    ),
)
