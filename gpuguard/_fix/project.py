"""A uv project: the change goes into pyproject.toml and uv.lock, or the next `uv sync` would take it back."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Iterator, MutableSequence, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import tomlkit
from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from tomlkit.exceptions import TOMLKitError

from gpuguard._compat.toolkits import Release
from gpuguard._machine.manager import uv_project_folder

from .commands import Command
from .output import CannotChange, FixError
from .sources import Download, Source

_BOM = "\ufeff"
_COMMENT = re.compile(r"""(?m)^(?:[^#"'\n]|"[^"\n]*"|'[^'\n]*')*(#.*)""")
_SYSTEMS = {"linux": "Linux", "win32": "Windows", "darwin": "Darwin"}


@dataclass(frozen=True)
class Project:
    folder: Path

    @classmethod
    def find(cls) -> Project | None:
        """The project whose environment this is."""
        return cls(folder) if (folder := uv_project_folder()) else None

    @property
    def lock_file(self) -> Path:
        return self.folder / "uv.lock"

    @property
    def files(self) -> list[Path]:
        """The root's pyproject.toml, and those of a workspace's members."""
        root = self.folder / "pyproject.toml"
        members = _table(_parse(root), "tool", "uv", "workspace").get("members", ())
        found = (path for member in members for path in sorted(self.folder.glob(f"{member}/pyproject.toml")))
        return list(dict.fromkeys([root, *found]))

    @property
    def names(self) -> set[str]:
        return {canonicalize_name(_table(_parse(file), "project").get("name", "")) for file in self.files}

    def locked(self) -> set[tuple[str, str]]:
        """uv writes this file itself, and tomlkit would take seconds over it."""
        text = self.lock_file.read_text(encoding="utf-8")
        return set(re.findall(r'(?m)^name = "(.+)"\nversion = "(.+)"', text))

    def edits(
        self, downloads: Sequence[Download], removals: Collection[str], first_python: Release | None = None
    ) -> dict[Path, str]:
        """The new text of each file that changes. A Python before `first_python` keeps what it had."""
        documents = {file: _parse(file) for file in self.files}
        root, *_ = documents.values()
        pythons = _only_from(first_python, root)
        gone = set(removals) - {download.name for download in downloads}
        for requirements in (each for document in documents.values() for each in _requirement_lists(document)):
            _keep_off_this_system(requirements, gone)
        for download in downloads:
            declaring = [each for each in documents.values() if _pin(each, download, pythons)]
            if not declaring:  # a source, too, applies only to a direct dependency
                _add_dependency(root, download, pythons)
            for document in declaring or [root]:
                _set_source(document, download, pythons)
            if root not in declaring and download.source is None:
                _set_source(root, download, pythons)
        texts = {file: _as_saved(file, tomlkit.dumps(document)) for file, document in documents.items()}
        return {file: text for file, text in texts.items() if text != file.read_bytes().decode()}

    def lock(self, uv: Path, downloads: Sequence[Download]) -> Command:
        variables = {"UV_LOCKED": "0", "UV_FROZEN": "0"}
        for source in (download.source for download in downloads if download.source):
            parts, name = urlsplit(source.url), _index_name(source).upper().replace("-", "_")
            secrets = {"USERNAME": parts.username, "PASSWORD": parts.password}
            variables |= {f"UV_INDEX_{name}_{kind}": unquote(value) for kind, value in secrets.items() if value}
        # Without it, a mirror's 2.8.0+cpu would be locked for `==2.8.0`.
        exact = [f"--upgrade-package={self._as_declared(each)}" for each in downloads if "===" in each.requirement]
        return Command([str(uv), "lock", "--python", sys.executable, *exact], variables, self.folder)

    def _as_declared(self, download: Download) -> str:
        """With the marker of the project's own entry, since other systems and Pythons may keep another version."""
        lists = (each for file in self.files for each in _requirement_lists(_parse(file)))
        markers = (entry.marker for each in lists for _, entry in _entries(each, [download.name]))
        return _line(download.requirement, "", next(markers, None))

    def check_lock(self, downloads: Sequence[Download]) -> None:
        locked = self.locked()
        for download in downloads:
            versions = [version for name, version in locked if name == download.name]
            if not any(Requirement(download.requirement).specifier.filter(versions)):
                raise FixError(f"uv locked {download.name} {', '.join(versions)}, where {download.version} is needed.")


def _parse(file: Path) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(file.read_text(encoding="utf-8-sig"))
    except (TOMLKitError, UnicodeDecodeError) as error:
        raise FixError(f"{file} cannot be read: {error}") from error


def _as_saved(file: Path, text: str) -> str:
    """With the comments that went with a removed entry, and the file's own BOM and line ends."""
    old = file.read_bytes().decode()
    kept = _COMMENT.findall(text)
    if lost := [comment for comment in _COMMENT.findall(old.replace("\r\n", "\n")) if comment not in kept]:
        text = "\n".join([text.rstrip("\n"), *lost, ""])
    return _BOM * old.startswith(_BOM) + (text.replace("\n", "\r\n") if "\r\n" in old else text)


def _table(document: Any, *keys: str) -> Any:
    for key in keys:
        document = document.get(key, {})
    return document


def _requirement_lists(document: Any) -> Iterator[MutableSequence[Any]]:
    yield _table(document, "project").get("dependencies", [])
    yield from _table(document, "project", "optional-dependencies").values()
    yield from _table(document, "dependency-groups").values()
    yield _table(document, "tool", "uv").get("dev-dependencies", [])


def _entries(requirements: MutableSequence[Any], names: Collection[str]) -> Iterator[tuple[int, Requirement]]:
    """Those for these packages that hold on this machine."""
    for position, text in enumerate(list(requirements)):
        try:
            entry = Requirement(text) if isinstance(text, str) else None  # a group may include another
        except InvalidRequirement:
            continue
        if (
            entry
            and canonicalize_name(entry.name) in names
            and (not entry.marker or entry.marker.evaluate({"extra": ""}))
        ):
            yield position, entry


def _only_from(first: Release | None, root: Any) -> str:
    """The marker for the Pythons that have the new wheels. Empty: the project allows no other."""
    try:
        allowed = SpecifierSet(_table(root, "project").get("requires-python") or ">={}.{}".format(*sys.version_info))
    except InvalidSpecifier:  # uv will say so
        return ""
    has_older = first and any(allowed.contains(f"3.{minor}.99") for minor in range(first.minor))
    return f"python_version >= '{first}'" if has_older else ""


def _both(marker: object, other: str) -> str:
    return f"({marker}) and {other}" if marker and other else str(marker or other)


def _here(pythons: str = "") -> str:
    return " and ".join(filter(None, [f"sys_platform == '{sys.platform}'", pythons]))


def _specifier(download: Download) -> str:
    """Other systems share the line. A source names the build where it can, so that they keep a version to find."""
    specifier = download.requirement.removeprefix(download.name).replace("===", "==")
    return specifier.partition("+")[0] if download.source else specifier


def _line(name: str, specifier: str, marker: object) -> str:
    return f"{name}{specifier}" + (f"; {marker}".replace('"', "'") if marker else "")


def _pin(document: Any, download: Download, pythons: str) -> bool:
    is_declared = False
    for requirements in _requirement_lists(document):
        for position, entry in _entries(requirements, [download.name]):
            extras = f"[{','.join(sorted(entry.extras))}]" if entry.extras else ""
            requirements[position] = _line(entry.name + extras, _specifier(download), _both(entry.marker, pythons))
            if pythons:
                entry.marker = Marker(_both(entry.marker, pythons.replace(">=", "<")))
                requirements.append(str(entry).replace('"', "'"))
            is_declared = True
    return is_declared


def _keep_off_this_system(requirements: MutableSequence[Any], names: Collection[str]) -> None:
    for position, entry in _entries(requirements, names):
        requirements[position] = _line(entry.name, str(entry.specifier), _elsewhere(entry.marker))


def _elsewhere(marker: object, pythons: str = "") -> str:
    elsewhere = _here().replace("==", "!=")
    return _both(marker, f"({elsewhere} or {pythons.replace('>=', '<')})" if pythons else elsewhere)


def _add_dependency(root: Any, download: Download, pythons: str) -> None:
    table, key = (
        (root["project"], "dependencies") if "project" in root else (root.setdefault("dependency-groups", {}), "dev")
    )
    table.setdefault(key, tomlkit.array()).append(_line(download.name, _specifier(download), _here(pythons)))


def _set_source(document: Any, download: Download, pythons: str) -> None:
    """This system takes the package from the new place, and every other system from where it did."""
    sources = _table(document, "tool", "uv", "sources")
    key = next((key for key in sources if canonicalize_name(key) == download.name), download.name)
    old = sources[key].unwrap() if key in sources else []
    entries = []
    for entry in old if isinstance(old, list) else [old]:
        if "extra" in entry or "group" in entry:
            raise CannotChange(f"this project picks its {download.name} by an extra or a group")
        systems = _systems_of(entry.get("marker"))
        if systems - {sys.platform} or pythons:
            marker = _elsewhere(entry.get("marker"), pythons)
            entries.append({**entry, "marker": marker} if sys.platform in systems else entry)
    if download.source:
        entries.append({"index": _add_index(document, download.source), "marker": _here(pythons)})
    if entries and entries != old:
        array = tomlkit.array().multiline(True)
        for entry in entries:
            inline = tomlkit.inline_table()
            inline.update(entry)
            array.append(inline)
        _uv_settings(document).setdefault("sources", tomlkit.table())[key] = array
    elif not entries and key in sources:
        del sources[key]


def _systems_of(marker: str | None) -> set[str]:
    """The systems on which the marker can hold."""
    return {
        platform
        for platform, system in _SYSTEMS.items()
        for machine in ("x86_64", "AMD64", "aarch64", "arm64")
        for minor in range(8, 20)
        if marker is None
        or Marker(marker).evaluate(
            {
                "sys_platform": platform,
                "platform_system": system,
                "os_name": "nt" if platform == "win32" else "posix",
                "platform_machine": machine,
                "python_version": f"3.{minor}",
                "python_full_version": f"3.{minor}.0",
            }
        )
    }


def _uv_settings(document: Any) -> Any:
    return document.setdefault("tool", tomlkit.table(True)).setdefault("uv", tomlkit.table(True))


def _index_name(source: Source) -> str:
    """A flat folder that holds one package is named after it."""
    return "-".join(dict.fromkeys(["pytorch", source.variant, re.sub(r"\W", "", source.url.rpartition("/")[2])]))


def _add_index(document: Any, source: Source) -> str:
    parts = urlsplit(source.url)
    url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    indexes = _uv_settings(document).setdefault("index", tomlkit.aot())
    if known := next((each for each in indexes if each.get("url", "").rstrip("/") == url and "name" in each), None):
        return str(known["name"])
    name = _index_name(source)
    while any(each.get("name") == name for each in indexes):
        name += "-mirror"
    index = tomlkit.table() if isinstance(indexes, tomlkit.items.AoT) else tomlkit.inline_table()
    index.update({"name": name, "url": url, "explicit": True, **({"format": "flat"} if source.is_flat else {})})
    indexes.append(index)
    return name
