"""The packages that are compiled against torch or pin it, found by what their libraries link. None is imported."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from gpuguard._compat.companions import STACK

from .elf import read_elf
from .inventory import Distribution, installed_distributions, read_text
from .native_code import links_torch, variants_of_each

_NATIVE = (".so", ".pyd")
_TORCHS_OWN = re.compile(r"torch|(pytorch-)?triton(-.*)?|nvidia-.*-cu\d+")
_NO_PART_OF_IT = ("test", "tests", "docs", "examples", "benchmarks", "scripts", "tools", "setup", "csrc", "hopper")
_EDITABLE_MAPPING = re.compile(r"(?m)^MAPPING\b.*")  # in the finder that setuptools writes


class Dependent(NamedTuple):
    name: str
    version: str
    modules: tuple[str, ...]  # to import after torch: its top-level ones, and then its compiled ones that link torch
    libraries: tuple[Path, ...]  # those that link torch


def torch_dependents(also: Collection[str] = ()) -> dict[str, Dependent]:
    """Those that link torch, pin it, belong to its stack or are named in `also`."""
    found = {}
    for name, distribution in installed_distributions().items():
        libraries = linked_libraries(distribution)
        if name != "torch" and (libraries or name in (*STACK, *also) or distribution.requirements().get("torch")):
            modules = dict.fromkeys([*_top_level(distribution), *_compiled_modules(libraries)])
            found[name] = Dependent(name, distribution.version, tuple(modules), tuple(libraries))
    return found


def linked_libraries(distribution: Distribution) -> dict[Path, Path]:
    """Its libraries that link torch, each with the folder that it is imported from."""
    if _TORCHS_OWN.fullmatch(distribution.name):
        return {}
    return {path: root for path, root in native_libraries(distribution).items() if links_torch(path)}


def native_libraries(distribution: Distribution) -> dict[Path, Path]:
    listed = distribution.files(*_NATIVE, ".pth", "_finder.py")
    found = {path: Path(distribution.site) for path in listed if path.suffix in _NATIVE}
    for place in _unlisted_places(distribution, listed):
        found |= dict.fromkeys(_libraries_at(place), place.parent)
    return found


def _unlisted_places(distribution: Distribution, listed: Collection[Path]) -> Iterator[Path]:
    """The top-level packages and modules of an editable install, and of one that `setup.py` made."""
    site = Path(distribution.site)
    roots = [] if listed or os.path.exists(distribution.folder / "RECORD") else [site]
    for path in (path for path in listed if path.parent == site):
        if path.suffix == ".pth":
            lines = (line for line in read_text(path).splitlines() if line and not line.startswith(("#", "import ")))
            roots += (site / line for line in lines)
        elif mapping := path.name.startswith("__editable__") and _EDITABLE_MAPPING.search(read_text(path)):
            yield from (Path(place.replace("\\\\", "\\")) for place in re.findall(r"': '([^']+)'", mapping[0]))
    for root in roots:
        names = read_text(distribution.folder / "top_level.txt").split()
        if not names:
            own = [] if root == site else [path.parent.name for path in root.glob("*/__init__.py")]
            names = [distribution.name.replace("-", "_"), *own]
        yield from (root / name for name in names)


def _libraries_at(place: Path) -> Iterator[Path]:
    """Only packages are entered: a checkout may hold a data set or an environment."""
    if not os.path.isdir(place):
        yield from (path for path in place.parent.glob(f"{place.name}.*") if path.suffix in _NATIVE)
    for parent, folders, names in os.walk(place):
        folders[:] = (name for name in folders if name == "lib" or os.path.exists(Path(parent, name, "__init__.py")))
        yield from (Path(parent, name) for name in names if name.endswith(_NATIVE))


def _top_level(distribution: Distribution) -> list[str]:
    site = Path(distribution.site)
    sources = (path.relative_to(site).parts for path in distribution.files(".py") if path.is_relative_to(site))
    names = [parts[0].removesuffix(".py") for parts in sources if parts[1:] in ((), ("__init__.py",))]
    places = _unlisted_places(distribution, distribution.files(".pth", "_finder.py"))
    names += (place.name for place in places if os.path.exists(place) or os.path.exists(f"{place}.py"))
    public = [name for name in names if name.isidentifier() and name[0] != "_" and name not in _NO_PART_OF_IT]
    return [name for name in public if name.lower() == distribution.name.replace("-", "_")] or public


def _compiled_modules(libraries: dict[Path, Path]) -> Iterator[str]:
    """Variants of one library register the same operators, so the choice among them is left to their package."""
    for path, *others in variants_of_each(libraries):
        parts = [*path.relative_to(libraries[path]).parts[:-1], path.name.partition(".")[0]]
        elf = read_elf(path)
        is_module = elf.defines(f"PyInit_{parts[-1]}") if elf else path.suffix == ".pyd"
        if is_module and not others and all(part.isidentifier() for part in parts):
            yield ".".join(parts)
