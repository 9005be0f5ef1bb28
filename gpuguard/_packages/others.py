"""The packages that have no code here. One that gains some gets a folder."""

from .profile import ASTRAL, Profile


def _from_source(name: str, *more_words: str) -> Profile:
    compiled = (name.replace("-", "_"), *more_words)
    return Profile(name, words="|".join(compiled), compiled=compiled, has_source_in_index=True)


APPLICATIONS = (
    Profile(
        "kohya-ss", title="kohya's scripts", shown_by=("{sd-scripts|sd_scripts|kohya_ss}/", "library/train_util.py")
    ),
    Profile(
        "stable-diffusion-webui", title="Stable Diffusion web UI", shown_by=("modules/sd_hijack_optimizations.py",)
    ),
)
PROFILES = (
    Profile("accelerate", ("accelerate",), answers="accelerate.utils.imports", may_be_hidden=False),
    Profile("datasets", ("datasets",), is_awaited=True),
    Profile("unsloth", ("unsloth", "unsloth_zoo")),
    Profile("cupy", ("cupy", "cupy_backends")),
    Profile("ultralytics", ("ultralytics",)),
    Profile("ray", ("ray",)),
    Profile("autoawq", ("awq",)),
    Profile("open-clip-torch", ("open_clip",)),
    Profile("liger-kernel", ("liger_kernel",), words="liger_kernel"),
    Profile("flash-linear-attention", ("fla",), words=r"[\\/]fla[\\/]"),
    Profile("exllamav2", words="exllamav2", compiled=("exllama",)),
    Profile("auto-gptq", words="auto_?gptq", compiled=("gptq",)),
    Profile("autoawq-kernels", words="awq_(?:ext|inference)", compiled=("awq_",)),
    Profile("transformer-engine-torch", words="transformer_engine", compiled=("transformer_engine",)),
    _from_source("mamba-ssm", "selective_scan")._replace(modules=("mamba_ssm",), prebuilt_at=ASTRAL),
    _from_source("natten")._replace(is_attention=True),
    _from_source("causal-conv1d")._replace(prebuilt_at=ASTRAL),
    _from_source("torch-scatter")._replace(prebuilt_at=ASTRAL, has_fallback=True),
    *map(_from_source, ("gsplat", "torch-sparse", "torch-cluster", "torch-spline-conv")),
    *(Profile(name, prebuilt_at=ASTRAL) for name in ("detectron2", "pytorch3d")),
)
