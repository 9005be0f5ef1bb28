"""ONNX Runtime."""

from gpuguard._core.integration import PatchPoint

from ..profile import Profile, quirks

_SESSIONS = PatchPoint("onnxruntime.capi.onnxruntime_inference_collection", "guard:patch")
PROFILE = Profile(
    "onnxruntime",
    ("onnxruntime",),
    __name__,
    integration=quirks(__name__, _SESSIONS, doctor="doctor:DOCTOR"),
    other_names=("onnxruntime-gpu",),
)
