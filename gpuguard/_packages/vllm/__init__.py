"""vLLM."""

from gpuguard._core.integration import Integration, PatchPoint

from ..profile import Profile

_COMPILE_STEP = PatchPoint("vllm.compilation.compiler_interface", "guard:patch", releases=">=0.8")

PROFILE = Profile(
    "vllm",
    ("vllm",),
    __name__,
    ("causes",),
    Integration("compile", __name__, (_COMPILE_STEP,)),
    words=r"vllm_flash_\w+|vllm[\\/._]{0,2}(?:_c|_moe_c)\b",
    compiled=("vllm",),
    title="vLLM",
    compiles_in="vllm/compilation",
    shown_by=(
        "vllm/{v1|engine|worker|model_executor|attention|entrypoints|config|platforms}",
        "(EngineCore",
        "[engine.py",
    ),
)
