"""Words that show where a generic error comes from."""

import re

from gpuguard._packages import COMPANIONS, PROFILES

NO_FRAME = "(no frame)"  # the origin of an error that has no traceback
TRITON_FRAMES = ("triton/{runtime|compiler|backends|common|third_party|knobs|windows_utils|__init__|init}",)
INDUCTOR_FRAMES = ("torch/_inductor/",)
INDUCTOR_WRAPPERS = ("backend='{inductor|compile_fn}' raised", "{InductorError|LoweringException|SubprocException}")
TOOLCHAIN = (*TRITON_FRAMES, *INDUCTOR_FRAMES, *INDUCTOR_WRAPPERS)
USING_THE_GPU = ("{cuda|gpu|cudnn|cublas|nccl|cutlass|kernel|accelerator}", "not implemented for 'Half'")
COMPILING = ("{triton|inductor|ninja|cpp_extension|compil}",)
LOADER_FAILED = ("undefined symbol", "DLL load failed", "cannot open shared object", "No module named 'triton")
TORCH_IMPORT = ("torch/{__init__|init}.py",)

CACHE_FOLDERS = ("/.triton", "{torchinductor|tmp.pid_|__grp__}", "{triton|inductor|torch_compile}{_|-|/}cache")
PTXAS_CODE = (
    "in {make_cubin|get_ptxas|_path_to_binary|path_to_ptxas}",
    "triton/knobs.py in {from_path|transform}",
)
# The sources, modules and folders that Triton and Inductor hand to the host's compiler.
GENERATED_CODE = (
    *TOOLCHAIN,
    *CACHE_FOLDERS,
    "{cuda_utils|__triton_launcher|CppCompileError}",
    "C++ compile error",
    "{tmp|temp}{NAME}/main.{c|obj}",
    " main.c ",
    "nvidia/driver.c",
)

COMPANION = "|".join(COMPANIONS)  # these two go inside the braces of a choice
COMPILED = "|".join(word for each in PROFILES for word in each.compiled)
ATTENTION_LIBRARIES = tuple(word for each in PROFILES if each.is_attention for word in each.compiled)
EXTENSIONS = (
    f"{{{COMPILED}}}",
    # Of these, only the words are known.
    "{torchtext|torchsparse|fbgemm_gpu|/apex/|nunchaku|torch_extensions}",
    "{mmdet|detectron2|maskrcnn|groundingdino|deform_attn|deform_conv|pointnet2|spconv|MinkowskiEngine}",
    "{pytorch3d|kaolin|nvdiffrast|tinycudann|gaussian_rasterization|simple_knn|custom_rasterizer}",
)

_QUOTED_PATH = re.compile(r"\].{0,160}?: ?['\"]([^'\"]{1,1000})")


def quoted_path(text: str) -> str:
    """The file that the OSError at the start of this text names."""
    found = _QUOTED_PATH.search(text[:1300], 0)
    return found[1] if found and found.start() < len("[winerror 12345]") else ""
