"""Each bitsandbytes has a library for every CUDA release of its time."""

from packaging.specifiers import SpecifierSet

from gpuguard._compat.companions import Builds, series_of
from gpuguard._compat.install import InstallConstraints
from gpuguard._compat.toolkits import Release, cuda_of


class _Bitsandbytes(Builds):
    def release_for(self, torch: str, allowed: SpecifierSet | None = None) -> str | None:
        """Later ones drop old cards and toolkits, so the newest is taken only where it must be."""
        rows = [row for row in self.table["releases"] if Release.parse(row["first_torch"]) <= Release.parse(torch)]
        cuda = cuda_of(torch) or Release(0, 0)
        return next((row["release"] for row in rows[1:] or rows if cuda <= Release.parse(row["last_cuda"])), None)

    def has_code_for(self, cuda: Release, now: InstallConstraints) -> bool:
        series = series_of(now.companions[self.name])
        earlier = (row for row in self.table["releases"] if Release.parse(row["release"]) < series)
        is_of_its_time = any(cuda <= Release.parse(row["last_cuda"]) for row in earlier)
        return super().has_code_for(cuda, now) or (self.name not in now.companion_cudas and is_of_its_time)


BUILDS = _Bitsandbytes("bitsandbytes", is_optional=True, adds_cards=True)
