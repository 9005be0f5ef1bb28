"""torchvision has a build for every build of torch."""

from gpuguard._compat.companions import BuiltWithTorch

BUILDS = BuiltWithTorch("torchvision", is_usual=True)
