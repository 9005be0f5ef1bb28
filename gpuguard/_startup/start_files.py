"""Files in site-packages that make every Python of an environment call a function as it starts."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from gpuguard._core.files import write_whole

_START_SECONDS = 120
_FIRST_WITH_START_FILES = (3, 15)  # they replace the import lines of .pth files, which 3.18 is to ignore


def write(site: Path, name: str, origin: str, module: str, function: str) -> Path:
    """Installers do not know these files, so they outlive an uninstall of the module, and must then be silent."""
    code = f"try: import {module}\nexcept ImportError: pass\nelse: {module}.{function}()"
    write_for_all(path := site / f"{name}.pth", f"# {origin}\nimport sys; exec({code!r}, {{}})\n".encode())
    if sys.version_info >= _FIRST_WITH_START_FILES:  # an entry point cannot catch its own ImportError
        write_for_all(site / f"_{name}.py", f"# {origin}\ndef start():\n    exec({code!r}, {{}})\n".encode())
        write_for_all(site / f"{name}.start", f"# {origin}\n_{name}:start\n".encode())
    return path


def remove(site: Path, name: str) -> None:
    files = (site / f"{name}.start", site / f"{name}.pth", site / f"_{name}.py", *site.glob(f"__pycache__/_{name}.*"))
    for file in filter(os.path.lexists, files):
        file.unlink()


def write_for_all(path: Path, content: bytes) -> None:
    """Every user's Python must be able to read it, whatever the umask, and none must read half of it."""
    if not (path.is_file() and path.read_bytes() == content and is_readable_by_all(path)):
        write_whole(path, content, 0o644)


def is_readable_by_all(path: Path) -> bool:
    return path.stat().st_mode & 0o444 == 0o444


def is_loaded_at_start(module: str) -> bool:
    """In a plain Python: one that has neither this process's PYTHONPATH nor its working directory."""
    env = {
        name: value for name, value in os.environ.items() if name != "PYTHONPATH" and not name.startswith("_GPUGUARD")
    }
    command = [sys.executable, "-c", f"import sys; sys.exit({module!r} not in sys.modules)"]
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_START_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0
