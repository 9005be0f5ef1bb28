"""Several releases of torchao fit each torch, so the other packages' pins choose among them."""

from dataclasses import replace

from gpuguard._compat.companions import ForARange
from gpuguard._compat.install import InstallConstraints
from gpuguard._compat.toolkits import Release
from gpuguard._compat.wheels import Wheel


class _Torchao(ForARange):
    def within_pins(self, wheel: Wheel, torch: str, now: InstallConstraints) -> Wheel | None:
        version = self.release_for(torch, now.allowed(self.name))
        is_other = version != now.companions.get(self.name, "").partition("+")[0]
        return replace(wheel, version=version) if version and is_other else None

    def has_code_for(self, cuda: Release, now: InstallConstraints) -> bool:
        return True


BUILDS = _Torchao("torchao", is_optional=True, is_removed_if_unfit=True)
