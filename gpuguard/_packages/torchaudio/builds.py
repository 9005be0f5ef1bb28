"""torchaudio is built with torch, and loses much at 2.9."""

from gpuguard._compat.builds import TorchRelease
from gpuguard._compat.companions import BuiltWithTorch, series_of
from gpuguard._compat.install import InstallConstraints
from gpuguard._compat.toolkits import Release
from gpuguard._compat.wheels import Wheel

_FIRST_BY_TORCHCODEC = Release(2, 9)  # from this release on, it reads and writes files through that
# It has no build for these variants (pytorch/pytorch#193651). This release compares only the major CUDA version.
_PLAIN_SERVES = {"cu132": "2.11.1"}


class _Torchaudio(BuiltWithTorch):
    def wheel(self, release: TorchRelease, variant: str, platform: str) -> Wheel | None:
        if variant in _PLAIN_SERVES:
            return Wheel(self.name, _PLAIN_SERVES[variant])
        return super().wheel(release, variant, platform)

    def needs(self, version: str) -> str | None:
        return "torchcodec" if series_of(version) >= _FIRST_BY_TORCHCODEC else None

    def loss(self, before: str, after: str, now: InstallConstraints) -> str | None:
        if self.needs(before) or not self.needs(after):
            return None
        text = f"torchaudio {after} lacks `info`, `list_audio_backends`, `io` and `sox_effects`, which {before} has."
        return text if now.has_ffmpeg else f"{text} Its `load` and `save` need FFmpeg, which is not installed."


BUILDS = _Torchaudio("torchaudio", is_usual=True)
