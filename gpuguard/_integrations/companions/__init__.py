"""The packages and CUDA libraries around torch."""

from gpuguard._core.integration import Integration, PatchPoint

SITE = "companions"
COMPANIONS = ("torchvision", "torchaudio", "torchcodec", "torchao", "bitsandbytes", "xformers")
# These import whichever optional package they find.
PROBING_LIBRARIES = ("transformers", "diffusers", "peft", "accelerate")

INTEGRATION = Integration(
    SITE,
    __name__,
    (
        PatchPoint("importlib.util", "hiding:watch_probes"),
        PatchPoint("lightning_utilities.core.imports", "hiding:watch_lightnings_probes", releases=">=0.15"),
        PatchPoint("peft.import_utils", "hiding:hide_rejected_torchao", releases=">=0.17"),
        PatchPoint("diffusers.utils.import_utils", "hiding:hide_rejected_torchao"),
        *(PatchPoint(f"{name}.*", "failures:import_without_culprit", "failure") for name in PROBING_LIBRARIES),
        *(PatchPoint(name, "failures:explain", "failure") for name in (*COMPANIONS, "xformers.ops")),
        PatchPoint("transformers.utils.import_utils", "refusals:let_through"),
        PatchPoint("diffusers.utils.import_utils", "refusals:let_through"),
        PatchPoint("bitsandbytes.*", "triton_apis:supply_perf_model", "failure"),
        PatchPoint("xformers.triton.vararg_kernel", "triton_apis:allow_assigning_src", releases=">=0.0.23,<0.0.33"),
        PatchPoint("torchaudio._torchcodec", "audio:explain_failures", releases=">=2.9"),
        PatchPoint("torch", "shadowed:load_torchs_own", "before"),
        PatchPoint("torch", "shadowed:load_remaining"),
        PatchPoint("ctypes", "loader:patch_ctypes"),
        PatchPoint("importlib.machinery", "loader:patch_extension_loader"),
        PatchPoint("ctranslate2", "ctranslate2_models:patch"),
    ),
    is_bypassed_on_retry=False,
    doctor="doctor:DOCTOR",
)
