"""The record of all that is known of one package. It holds only data, since every `import gpuguard` reads it."""

import importlib
from typing import Any, Literal, NamedTuple

from gpuguard._core.integration import Integration, PatchPoint

SITE = "companions"  # of the packages that have no site of their own
ASTRAL = "https://wheels.astral.sh/simple/{variant}/"


class Profile(NamedTuple):
    name: str  # to install. Only these names go into a suggested command, never a log's own
    modules: tuple[str, ...] = ()  # at the top level, its main one first. The errors that they raise are diagnosed
    folder: str = ""  # its package under `_packages`
    # The modules there that lower layers load: the planner's rules, the reader of its files, the catalogue's family.
    parts: tuple[Literal["builds", "files", "causes"], ...] = ()
    integration: Integration | None = None
    tested: tuple[str, ...] = ()  # the releases that the tests install
    other_names: tuple[str, ...] = ()  # further distributions that are a part or a form of it

    words: str = ""  # a regular expression that shows it in a lower-case log
    compiled: tuple[str, ...] = ()  # the words that show its compiled part in a path or a traceback
    clues: tuple[str, ...] = ()  # phrases in which it states versions
    title: str = ""  # of an application, with the phrases that show it in a traceback
    shown_by: tuple[str, ...] = ()
    compiles_in: str = ""  # the folder of its own compile step, which is all that its switch turns off
    is_attention: bool = False
    misfit_code: str = ""  # for a release that does not fit torch, where no compiled part is to blame
    missing_code: str = ""  # where it, or a system library that it needs, is absent

    may_be_hidden: bool = True
    entry: str = ""  # the module to try, where importing the package alone proves little
    answers: str = ""  # of a library that imports each optional package that it finds: the module that looks for them
    raises_at_rejected: bool = False  # that module raises at a release which it does not accept
    is_awaited: bool = False  # it can meet a fault before it imports any patched library, so the hook wakes for it

    kernels: str = ""  # the libraries without which it fails on the card, as a pattern for `glob`
    has_fallback: bool = False  # the guard has one for all of those kernels
    imports_without_kernels: bool = False
    has_source_in_index: bool = False  # otherwise the index may hold an unrelated project by that name
    prebuilt_at: str = ""  # an index with wheels of it for Linux, by the variant of torch
    needs_nvcc: bool | None = None  # to build code at run time. None: its files are left to say
    prebuilt_in: str = ""  # the distribution that spares it that
    uses_triton: bool = False

    @property
    def has_own_row(self) -> bool:
        """In the doctor's table."""
        return bool(self.integration and self.integration.doctor and self.integration.site in self.modules)

    def part(self, name: str) -> Any:
        """None where it has no such part."""
        return importlib.import_module(f"{self.folder}.{name}") if name in self.parts else None


def quirks(folder: str, *points: PatchPoint, doctor: str | None = None) -> Integration:
    return Integration(SITE, folder, points, is_bypassed_on_retry=False, doctor=doctor)
