"""ComfyUI."""

from gpuguard._core.integration import PatchPoint

from ..profile import Profile, quirks

PROFILE = Profile(
    "comfyui",
    ("comfy",),
    __name__,
    integration=quirks(__name__, PatchPoint("comfy.options", "page:patch"), doctor="doctor:DOCTOR"),
    title="ComfyUI",
    shown_by=("{comfyui|custom_nodes|!!! Exception during processing}", "comfy/{ldm|model_|samplers|sd.py}"),
)
