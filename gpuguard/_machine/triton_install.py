"""What the installed Triton will do for a card. It is asked: in this process if it is imported, else in a child."""

from __future__ import annotations

import os
import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpuguard._compat import toolkits
from gpuguard._compat.toolkits import Release
from gpuguard._compat.triton_gpus import bundled_ptxas, is_proven
from gpuguard._core.state import BoundedCache

from .packages import is_triton_imported
from .programs import on_path
from .ptxas import PtxasError, inspect_ptxas

_LOWEST_TRIAL_PTX = Release(8, 7)

_installs: BoundedCache[Hashable, TritonInstall | None] = BoundedCache()


@dataclass(frozen=True)
class TritonInstall:
    folder: Path
    version: str
    arch: int
    ptxas_variable: str  # the one that overrides its ptxas for this card
    ptxas_candidates: tuple[Path, ...]  # the files that it tries, in order; it takes the first that prints a version
    ptxas_flags: tuple[str, ...]
    ptx_versions: Mapping[str, int] = field(hash=False, repr=False)

    def ptx_for(self, cuda: Release) -> Release | None:
        """The PTX version that it writes for a ptxas of this release. None: it refuses the release."""
        written = self.ptx_versions.get(str(cuda))
        return Release(*divmod(written, 10)) if written else None

    def with_its_choice(self) -> TritonInstall:
        """With only the ptxas that the imported Triton takes, which a program or an earlier look-up may have fixed."""
        from . import triton_questions

        chosen = locate(triton_questions.chosen_ptxas(self.arch) or "")
        return replace(self, ptxas_candidates=(chosen,) if chosen else ())

    def why_gpu_is_unknown(self) -> str | None:
        """None where its compiler knows the card. Forks differ from their number, so an unproven pair is tried."""
        if proven := is_proven(self.version, self.arch):
            return None
        from .triton_trials import try_in_child

        ptx = max(_LOWEST_TRIAL_PTX, toolkits.first_ptx(self.arch) or toolkits.newest_ptx_for_driver(Release(99, 0)))
        trial = try_in_child(self.folder, self.arch, {"ptx_version": ptx.major * 10 + ptx.minor})
        if trial.has_passed or trial.abort or trial.refusal:
            return trial.abort or trial.refusal or None
        return None if proven is None else "the published wheel of this release fails"


def ptxas_settings() -> Hashable:
    """Inductor and scripts set these variables late, so an answer holds only for their present values."""
    return frozenset(item for item in os.environ.items() if item[0].startswith("TRITON_PTXAS"))


def read_triton(folder: Path, arch: int) -> TritonInstall | None:
    """None for Triton 2, a build for another vendor, or one that cannot be imported."""
    key = folder, arch, ptxas_settings()
    return _installs[key] if key in _installs else _installs.remember(key, _ask(folder, arch))


def as_published(folder: Path, version: str, arch: int) -> TritonInstall | None:
    """What Triton would answer, where it has its published wheel's ptxas and no variable names another.

    It saves the doctor a child process, but lacks the variable and the flags. So it can only show that all is well.
    """
    bundled = bundled_ptxas(version, arch, windows=sys.platform == "win32")
    if bundled is None or ptxas_settings() or _is_in_working_directory(folder):
        return None
    try:
        ptxas = inspect_ptxas(folder.absolute() / "backends" / "nvidia" / "bin" / bundled[0])
    except PtxasError:
        return None
    if str(ptxas.cuda) != bundled[1]:
        return None
    written = {bundled[1]: ptxas.newest_ptx.major * 10 + ptxas.newest_ptx.minor}
    return TritonInstall(folder, version, arch, "", (ptxas.path,), (), written)


def _is_in_working_directory(folder: Path) -> bool:
    """`python -m` puts that on sys.path, and no program is run from there."""
    return folder.absolute().parent == Path.cwd()


def _ask(folder: Path, arch: int) -> TritonInstall | None:
    if is_triton_imported(folder):
        from . import triton_questions

        answers = triton_questions.ask(arch)
    elif _is_in_working_directory(folder) or not (folder / "backends" / "nvidia").is_dir():
        return None
    else:
        from .triton_children import ask_in_child

        answers = ask_in_child(folder, arch)
    if answers is None:
        return None
    return TritonInstall(
        folder,
        answers["version"],
        arch,
        answers["ptxas_variable"],
        tuple(filter(None, map(locate, answers["ptxas_candidates"]))),
        tuple(answers["ptxas_flags"]),
        answers["ptx_versions"],
    )


def locate(program: str) -> Path | None:
    """The file that runs when Triton starts this program, which may be a bare name."""
    if not os.path.dirname(program):
        return on_path(program.removesuffix(".exe"))
    return Path(program).absolute() if os.path.isfile(program) else None
