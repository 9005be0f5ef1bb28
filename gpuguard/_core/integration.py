"""The record that describes one guarded library. It holds only names, so reading it imports nothing."""

import importlib
from typing import Any, Literal, NamedTuple

When = Literal["after", "before", "failure"]


class PatchPoint(NamedTuple):
    """A function to call around the import of `target`. Its last argument is a `Patches`, for all that it changes.

    "after": it gets the module first. "before": it gets nothing else. "failure": it gets a `FailedImport` first,
    and returns the module to use, or None to let the error stand.
    """

    target: str
    function: str
    when: When = "after"
    site: str | None = None  # where another site's setting governs it
    # The releases of the library that are known to have `target`, or expected to. None: any of them may lack it.
    releases: str | None = ""

    @property
    def library(self) -> str:
        return self.target.partition(".")[0]


class Integration(NamedTuple):
    """Functions are named as "module:function", relative to `package`."""

    site: str  # its name in events, GPUGUARD_DISABLE and GPUGUARD_FORCE
    package: str
    patch_points: tuple[PatchPoint, ...]
    on_forced: str | None = None  # for a guard that stays away on a healthy machine, called when it becomes forced
    provide: str | None = None  # makes the absent library importable, for GPUGUARD_PROVIDE; it gets a `Patches`
    is_bypassed_on_retry: bool = True  # `guard(retry=True)` forces this site's fallback
    doctor: str | None = None  # a `Doctor` record

    def load(self, name: str) -> Any:
        module, attribute = name.split(":")
        return getattr(importlib.import_module(f"{self.package}.{module}"), attribute)
