"""The installed distributions, read quickly.

importlib.metadata parses each one's whole README as an email, and its import alone is a tenth of the doctor's time.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gpuguard import _side_stack

if TYPE_CHECKING:
    from packaging.requirements import Requirement

_SUFFIXES = (".dist-info", ".egg-info")


class Distribution(NamedTuple):
    name: str  # lower case, with hyphens
    site: str
    entry: str  # the name of its metadata's folder

    @property
    def folder(self) -> Path:
        return Path(self.site, self.entry)

    @property
    def version(self) -> str:
        """Empty for one that is half installed."""
        return next(iter(self._field("Version")), "")

    def requirement_lines(self) -> list[str]:
        return self._field("Requires-Dist")

    def requirements(self) -> dict[str, str]:
        """The version clauses, such as "==2.6.0", of all that it needs whatever the extras."""
        lines = (line for line in self.requirement_lines() if "extra" not in line.partition(";")[2])
        parts = (re.match(r"([\w.-]+)(?:\[.*?\])? *\(?([^;()@]*)", line) for line in lines)
        return {canonical(part[1]): part[2].strip() for part in parts if part}

    def requirements_here(self, is_wanted: Callable[[str], bool], extras: Sequence[str] = ()) -> list[Requirement]:
        """Those of the wanted packages that hold on this machine. One that cannot be read is passed over."""
        found = []
        for line in self.requirement_lines():
            if is_wanted(name_in(line)) and (extras or "extra" not in line.partition(";")[2]):
                from packaging.requirements import Requirement  # slow to import

                with contextlib.suppress(ValueError, KeyError):
                    marker = (requirement := Requirement(line)).marker
                    if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                        found.append(requirement)
        return found

    def files(self, *suffixes: str) -> list[Path]:
        ending = "|".join(map(re.escape, suffixes))
        record = read_text(self.folder / "RECORD")
        ends = (found.end() - 1 for found in re.finditer(f"(?:{ending}),", record))
        return [Path(self.site, record[record.rfind("\n", 0, end) + 1 : end]) for end in ends]

    def _field(self, name: str) -> list[str]:
        folder = os.path.join(self.site, self.entry)
        file = os.path.join(folder, "METADATA" if self.entry.endswith(".dist-info") else "PKG-INFO")
        header = read_text(file if os.path.isdir(folder) else folder).partition("\n\n")[0]
        return [value.strip() for value in re.findall(f"\n{name}:(.+)", f"\n{header}")]


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def name_in(requirement: str) -> str:
    return canonical(re.split(r"[^\w.-]", requirement, maxsplit=1)[0])


def read_text(path: str | Path) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def distributions_in(site: str | Path) -> dict[str, Distribution]:
    try:
        entries = sorted(os.listdir(site))
    except (OSError, ValueError):
        return {}
    # pip parks old files under ~, and macOS writes ._ beside each file on a foreign disk.
    stems = {entry: entry.rpartition(".")[0] for entry in entries if entry.endswith(_SUFFIXES) and entry[0] not in "~."}
    if "EGG-INFO" in entries:  # as `python setup.py install` leaves it
        stems["EGG-INFO"] = os.path.basename(site)
    names = {entry: canonical(stem.partition("-")[0]) for entry, stem in stems.items()}
    return {name: Distribution(name, os.fspath(site), entry) for entry, name in names.items()}


def installed_distributions() -> dict[str, Distribution]:
    """Of several with one name, the one that an import finds."""
    sites = reversed([entry or "." for entry in sys.path if isinstance(entry, str)])
    hidden = _side_stack.hidden()
    return {name: each for site in sites for name, each in distributions_in(site).items() if name not in hidden}
