"""Who supplied this Python, which decides how it gets its headers and a compiler."""

import functools
import platform
import re
import sys
from pathlib import Path
from typing import NamedTuple

from .inventory import read_text


class PythonOrigin(NamedTuple):
    system: str = "debian"  # the family of the Linux distribution; "": another, or no Linux
    is_systems_own: bool = True  # as opposed to a portable one, or one from pyenv or uv
    conda_prefix: str | None = None


SYSTEM_FAMILIES = ("debian", "fedora", "suse", "arch", "alpine")


@functools.cache
def read_python_origin() -> PythonOrigin:
    try:
        release = platform.freedesktop_os_release()
    except (OSError, UnicodeDecodeError):
        release = {}
    names = f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".replace("ubuntu", "debian").replace(
        "rhel", "fedora"
    )
    system = next((family for family in SYSTEM_FAMILIES if family in names.split()), "")
    is_conda = Path(sys.base_prefix, "conda-meta").is_dir()
    return PythonOrigin(system, sys.base_prefix == "/usr", sys.base_prefix if is_conda else None)


def is_made_by_uv() -> bool:
    return bool(re.search(r"(?m)^uv *=", read_text(Path(sys.prefix, "pyvenv.cfg"))))
