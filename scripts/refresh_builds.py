"""Add the releases of torch that have come out since the table of builds was written.

    uv run --group tables scripts/refresh_builds.py

It reads only the indexes' listings and metadata. These do not say which cards a build has code for, so a variant keeps
its last list, and the script names what is left to check.
"""

from __future__ import annotations

import argparse
import datetime
import functools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename
from packaging.version import Version
from pypi_simple import PYPI_SIMPLE_ENDPOINT, DistributionPackage, NoMetadataError, NoSuchProjectError, PyPISimple

TABLE = Path(__file__).resolve().parents[1] / "gpuguard" / "_compat" / "data" / "builds.json"
TORCH_INDEX = "https://download.pytorch.org/whl"
COMPANIONS = ("xformers", "torchvision", "torchaudio")
_CUDA_RUNTIME = re.compile(r"nvidia-cuda-runtime(-cu\d+)?|cuda-toolkit")

Row = dict[str, Any]


class Incomplete(Exception):
    """The indexes do not have all that a release's row needs."""


class Index:
    def __init__(self, url: str) -> None:
        self._client = PyPISimple(url)
        self.wheels = functools.cache(self._wheels)

    def _wheels(self, name: str) -> dict[Version, list[DistributionPackage]]:
        """Those of final releases, by their public version."""
        try:
            files = self._client.get_project_page(name, timeout=60).packages
        except NoSuchProjectError:
            return {}
        found: dict[Version, list[DistributionPackage]] = {}
        for file in files:
            if file.package_type == "wheel" and not file.is_yanked:
                version = parse_wheel_filename(file.filename)[1]
                if not version.is_prerelease:
                    found.setdefault(Version(version.public), []).append(file)
        return found

    def requirements(self, name: str, version: Version) -> dict[str, Requirement]:
        """Those of the wheel for Linux on x86-64."""
        for file in self.wheels(name).get(version, ()):
            if re.search(r"(linux.*x86_64|any)\.whl$", file.filename):
                try:
                    fields, _ = parse_email(self._client.get_package_metadata(file, verify=False, timeout=60))
                except NoMetadataError:
                    raise Incomplete(f"the index serves no metadata for {file.filename}") from None
                return {each.name: each for each in map(Requirement, fields.get("requires_dist", ()))}
        raise Incomplete(f"{name} {version} has no wheel for Linux")


def series(version: Version) -> str:
    return f"{version.major}.{version.minor}"


def lowest(requirement: Requirement) -> Version:
    return min(Version(clause.version.removesuffix(".*")) for clause in requirement.specifier)


def release_row(torch: Version, previous: Row, index: Index) -> Row:
    needs = index.requirements("torch", torch)
    cuda = next((lowest(each) for name, each in needs.items() if _CUDA_RUNTIME.fullmatch(name)), None)
    if cuda is None or "triton" not in needs:
        raise Incomplete("it names no CUDA runtime, or no Triton")
    triton = lowest(needs["triton"])
    tags = (tag for file in index.wheels("torch")[torch] for tag in parse_wheel_filename(file.filename)[3])
    pythons = sorted({int(tag.interpreter.removeprefix("cp3")) for tag in tags})
    return {
        "torch": str(torch),
        "default": f"cu{cuda.major}{cuda.minor}",
        "python": [f"3.{pythons[0]}", f"3.{pythons[-1]}"],
        "triton": str(triton),
        "triton_windows": series(triton) if series(triton) in map(series, index.wheels("triton-windows")) else None,
        **{name: companion_for(torch, name, Version(previous[name]), index) for name in COMPANIONS},
    }


def companion_for(torch: Version, name: str, previous: Version, index: Index) -> str:
    """The first that takes this torch. One that pins no torch thus stays, until someone has tried a newer one."""
    for version in sorted(each for each in index.wheels(name) if each >= previous):
        needed = index.requirements(name, version).get("torch")
        if needed is None or torch in needed.specifier:
            return str(version)
    raise Incomplete(f"no {name} takes it yet")


def extend_variants(table: Row, row: Row, previous: Row, torch_index: str) -> Iterator[str]:
    """Yield what is left to check."""
    torch, before = Version(row["torch"]), series(Version(previous["torch"]))
    for name, variant in {each["name"]: each for each in table["variants"]}.items():
        is_next = variant["last"] == before != series(torch)
        if is_next and torch in Index(f"{torch_index.rstrip('/')}/{name}/").wheels("torch"):
            variant["last"] = series(torch)
            yield f"torch {torch}+{name} is taken to have the cards of {before}: compare `torch.cuda.get_arch_list()`."
    if not any(each["name"] == row["default"] and each["last"] == series(torch) for each in table["variants"]):
        yield f"torch {torch} comes as {row['default']}: add that variant, with its cards."
    if series(Version(row["triton"])) != series(Version(previous["triton"])):
        yield f"Triton {row['triton']} is new: add a row for it if its ptxas has changed."


def as_text(table: Row) -> str:
    """One line for each row, so that a change is easy to review."""

    def entry(key: str, value: Any) -> str:
        if isinstance(value, list):
            return "[\n" + ",\n".join(f"    {json.dumps(row)}" for row in value) + "\n  ]"
        return json.dumps(value, indent=2).replace("\n", "\n  ") if key == "sources" else json.dumps(value)

    return "{\n" + ",\n".join(f'  "{key}": {entry(key, value)}' for key, value in table.items()) + "\n}\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--index", default=PYPI_SIMPLE_ENDPOINT, help="the index of a plain install")
    parser.add_argument("--torch-index", default=TORCH_INDEX, help="the one with a folder for each variant")
    parser.add_argument("--table", type=Path, default=TABLE)
    arguments = parser.parse_args()
    table, index = json.loads(arguments.table.read_bytes()), Index(arguments.index)
    rows, status = table["releases"], 0
    known = len(rows)
    for torch in sorted(each for each in index.wheels("torch") if each > Version(rows[-1]["torch"])):
        try:
            rows.append(release_row(torch, rows[-1], index))
        except Incomplete as reason:
            print(f"torch {torch} is left out: {reason}.", file=sys.stderr)
            status = 1
            break
        print(f"Added torch {torch}.", *extend_variants(table, rows[-1], rows[-2], arguments.torch_index), sep="\n  ")
    if len(rows) > known:
        table["date"] = datetime.date.today().isoformat()
        arguments.table.write_text(as_text(table), encoding="utf-8")
    return status


if __name__ == "__main__":
    sys.exit(main())
