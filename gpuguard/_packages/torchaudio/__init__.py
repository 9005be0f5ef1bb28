"""torchaudio."""

from gpuguard._core.integration import PatchPoint

from ..profile import Profile, quirks

CODECS = ("av", "soundfile")  # they can stand in for torchcodec

PROFILE = Profile(
    "torchaudio",
    ("torchaudio",),
    __name__,
    ("builds", "files"),
    quirks(__name__, PatchPoint("torchaudio._torchcodec", "guard:patch", releases=">=2.9")),
    tested=("2.6.0", "2.9.0"),
    words="torchaudio",
    compiled=("torchaudio",),
)
