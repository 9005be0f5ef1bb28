"""The source that an installed package was built from, as its installer recorded it (PEP 610)."""

import json
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from gpuguard._packages import profile_of

from .inventory import Distribution, read_text

REBUILT_FROM = "gpuguard-source.txt"  # in the metadata of what `gpuguard fix --build` has made


def source_of(package: Distribution) -> tuple[str, str]:
    """The source as pip takes it, or else why there is none. A namesake on an index may be anyone's code."""
    if source := read_text(package.folder / REBUILT_FROM):
        return source, ""
    try:
        origin = json.loads(read_text(package.folder / "direct_url.json") or "{}")
        url, vcs = origin.get("url", ""), origin.get("vcs_info")
        source = f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url
        is_editable, inside = origin.get("dir_info", {}).get("editable"), origin.get("subdirectory")
        is_wheel = urlsplit(url).path.endswith(".whl")
    except (ValueError, LookupError, AttributeError, TypeError):
        return "", "its direct_url.json is damaged"
    if not url and profile_of(package.name).has_source_in_index:
        return f"{package.name}=={package.version.partition('+')[0]}", ""
    if not url or is_wheel:
        return "", "it was installed as a wheel or by name, which does not say where its source is"
    if is_editable:
        return "", "it is an editable install, which is built in its own folder, where nothing could be undone"
    if url.startswith("file:") and not (folder := local_folder(url)).exists():
        return "", f"its source is no longer at {folder}"
    return source + (f"#subdirectory={inside}" if inside else ""), ""


def local_source(source: str) -> Path | None:
    """The folder, where the source is one."""
    folder = local_folder(source) if source.startswith("file:") and "#" not in source else None
    return folder if folder and folder.is_dir() else None


def local_folder(url: str) -> Path:
    parts = urlsplit(url)
    return Path(url2pathname(f"//{parts.netloc}{parts.path}" if parts.netloc else parts.path))
