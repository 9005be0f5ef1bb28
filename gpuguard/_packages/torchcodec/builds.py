"""Each torchcodec is for one torch, and loads the system's FFmpeg."""

from gpuguard._compat.builds import TorchRelease
from gpuguard._compat.companions import ForARange
from gpuguard._compat.install import InstallConstraints
from gpuguard._compat.toolkits import Release
from gpuguard._compat.wheels import Wheel


class _Torchcodec(ForARange):
    def wheel(self, release: TorchRelease, variant: str, platform: str) -> Wheel | None:
        version, table = self.release_for(release.torch), self.table
        if not version or (platform != "linux" and Release.parse(version) < Release.parse(table["first_beyond_linux"])):
            return None
        links_cuda = platform.startswith("linux") and Release.parse(version) >= Release.parse(table["first_plain_cuda"])
        if links_cuda and not variant.startswith(f"cu{table['plain_cuda']}"):
            # Every release has this build, which decodes on the CPU beside any torch.
            return Wheel(self.name, version, "cpu", is_tagged=True, is_plain=False)
        return Wheel(self.name, version)

    def left_by_hand(self, now: InstallConstraints) -> str | None:
        return None if now.has_ffmpeg else "torchcodec needs the shared libraries of FFmpeg, and none is installed."


BUILDS = _Torchcodec("torchcodec", is_optional=True, usual_cuda=12)
