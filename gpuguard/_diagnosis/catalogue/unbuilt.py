"""An extension that was installed from source without its CUDA part."""

from gpuguard._core.fixes import Note, SetVariable
from gpuguard._diagnosis.commands import Advice, Shell

from .advice import package_of, rebuild
from .entries import Cause, ErrorPattern, Evidence
from .places import EXTENSIONS, NO_FRAME

TITLE = "Extensions that were not built"
_CODE = "extension-built-without-cuda"
_COMPILED_PART = "{_C|_ext|_cuda|_CUDA}"
_BUILT_BY_HAND = (
    "mmcv|detectron2|sam2|groundingdino|maskrcnn_benchmark|pytorch3d|kaolin|pointnet2|pointnet2_ops|simple_knn"
    "|diff_gaussian_rasterization|torchsparse|gsplat|nunchaku|adet|model|layers|fcos_core"
)


def _build_again(evidence: Evidence, shell: Shell) -> Advice:
    return [
        Note(
            "`nvcc --version` must show torch's CUDA, and CUDA_HOME must name that toolkit. Where no card is in sight:"
        ),
        SetVariable("FORCE_CUDA", "1"),
        *rebuild(package_of(evidence), evidence),
    ]


CAUSES = (
    Cause(
        _CODE,
        "An extension was installed without its CUDA part, or that part was never built.",
        "A package that is installed from source leaves out its kernels, often in silence, if it finds no CUDA toolkit "
        "or no card, as in a Docker build. So does a checkout that is imported without having been built.",
        "the package was installed from source, and its folder holds no compiled library that links CUDA",
        tailored_fix=_build_again,
        raised_as=("NameError", "AssertionError", "AttributeError"),
        symptoms=("{_C'|extension}",),
    ),
)

PATTERNS = (
    ErrorPattern(
        _CODE,
        f"No module named '{{{_BUILT_BY_HAND}}}.{_COMPILED_PART}'{{END}}",
        "No module named '{MultiScaleDeformableAttention|DCNv3|amp_C|apex_C|_ext}'",
        "No module named '{custom_rasterizer_kernel|exllamav2_ext}'",
        "No module named '{fused_|selective_scan|causal_conv1d|point|iou3d|chamfer|correlation|deform}{PATH}cuda'",
        "cannot import name '{NAME}_{cuda|ext}' from ... .ops.",
        "name '{MSDA|autogptq_cuda_64|autogptq_cuda_256|ext_module}' is not defined",
        "apex.{NAME} requires cuda extensions",
        f"cannot import name '{_COMPILED_PART}' from {{|partially initialized module }}'{{{_BUILT_BY_HAND}}}",
        "Please compile MultiScaleDeformableAttention CUDA op",
        "{Detectron2 is n|N}ot compiled with GPU support",
        "implementation for device cuda:{N} not found",
        "not implemented for CPU ONLY build",
        "{was compiled with CPU_ONLY flag|The backend is compiled with CPU_ONLY}",
        "package was not compiled with CUDA support",
    ),
    ErrorPattern(
        _CODE,
        "Failed to load custom C++ ops. Running on CPU mode Only",
        "name '_C' is not defined",
        raised_in=(*EXTENSIONS, NO_FRAME),
    ),
    # A published CPU wheel says the same.
    ErrorPattern(
        f"extension-abi-mismatch {_CODE}", "Not compiled with CUDA support", raised_in=(*EXTENSIONS, NO_FRAME)
    ),
    ErrorPattern(
        _CODE,
        "cannot import name '{NAME}_cuda' from",
        "No module named '{NAME}_cuda'",
        near=EXTENSIONS,
        needs_facts=True,
    ),
)
