"""A torch that was replaced after this process imported it, as by an install from a notebook's cell."""

import sys
import traceback
from pathlib import Path

from gpuguard._core.record import Diagnosis
from gpuguard._machine.torch_build import read_build

from . import chains
from .catalogue import describe


def changed_torch() -> Diagnosis | None:
    version = sys.modules.get("torch.version")
    loaded, file = getattr(version, "__version__", None), getattr(version, "__file__", None)
    if not (loaded and file) or getattr(sys, "frozen", False):
        return None
    folder = Path(file).parent
    on_disk = read_build(folder)
    has_changed = on_disk.version != loaded if on_disk else not folder.exists()
    found = on_disk.version if on_disk else "none"
    return describe("torch-changed-on-disk", loaded=loaded, on_disk=found) if has_changed else None


def behind_failed_import(error: BaseException) -> Diagnosis | None:
    """What is imported now was made for the new torch, and meets the old one. Its error can be of any kind."""
    return changed_torch() if any(map(_is_from_an_import, chains.links(error))) else None


def _is_from_an_import(error: BaseException) -> bool:
    """Of torch or of an installed package. The program's own modules may fail for reasons of their own."""
    if isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "torch":
        return True
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    imported = [Path(code.co_filename) for code in codes if code.co_name == "<module>"]
    site = Path(getattr(sys.modules.get("torch"), "__file__", None) or "torch/absent").parent.parent
    is_installed = bool(imported) and imported[-1].is_relative_to(site) and imported[-1].name != "__main__.py"
    return is_installed and not isinstance(error, ModuleNotFoundError)
