"""CTranslate2, the engine of faster-whisper."""

from gpuguard._core.integration import PatchPoint

from ..profile import Profile, quirks

PROFILE = Profile(
    "ctranslate2",
    ("ctranslate2", "faster_whisper"),
    __name__,
    integration=quirks(__name__, PatchPoint("ctranslate2", "guard:patch"), doctor="doctor:DOCTOR"),
    tested=("4.9.4",),
    words=r"ctranslate2|faster.whisper",
)
