"""Lightning and torchmetrics go by a package's metadata, and ask find_spec only where it has none."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import Patches
from gpuguard._integrations.hiding.lookups import is_hidden


def patch(imports: ModuleType, patches: Patches) -> None:
    def make(read_version: Callable[..., str]) -> Callable[..., str]:
        distribution = Parameter(read_version, "distribution_name", 0)

        def version(*args: Any, **kwargs: Any) -> str:
            name = distribution.value(args, kwargs)
            if isinstance(name, str) and is_hidden(name.replace("-", "_"), "lightning_utilities"):
                raise imports.PackageNotFoundError(name)
            return read_version(*args, **kwargs)

        return version

    if hasattr(imports, "_version"):  # old releases use pkg_resources
        patches.wrap(imports, "_version", make)
