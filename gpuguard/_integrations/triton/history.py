"""What has gone wrong with Triton's launches in this process, so that no failure is paid for twice."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuguard._core import policy
from gpuguard._core.ladder import Fault, forced_fault
from gpuguard._core.state import BoundedCache, on_reset

HISTORY = "_gpuguard_history"  # only on a kernel that has needed help


@dataclass
class _Driver:
    fault: Fault | None = None  # Triton's driver cannot be built, so no kernel can be launched
    repair: Fault | None = None  # why its C modules are ours. Triton keeps them, so a reset does not forget this


driver = _Driver()
on_reset(lambda: setattr(driver, "fault", None))


class Workaround(NamedTuple):
    fault: Fault
    num_stages: int | None = None  # None: the fallback


class History:
    """One kernel's. It lives on the kernel, and so dies with it."""

    def __init__(self, kernel: Any) -> None:
        self.workarounds: BoundedCache[Hashable, Workaround] = BoundedCache()
        self.repairs: dict[int, tuple[Fault, str]] = {}  # by device
        self._variables = {p.name for p in kernel.params if not p.is_constexpr} | {"grid", "warmup"}
        self._names = kernel.arg_names

    def key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """All that decides which code is compiled, apart from alignment."""
        kinds = [
            (getattr(value, "dtype", value is None), getattr(value, "device", None))
            if name in self._variables
            else repr(value)
            for name, value in (*zip(self._names, args, strict=False), *kwargs.items())
        ]
        return (*kwargs, *kinds)


def history_of(kernel: Any) -> History:
    history: History = vars(kernel).get(HISTORY) or vars(kernel).setdefault(HISTORY, History(kernel))
    return history


def fault_of_every_launch(where: str) -> Fault | None:
    if policy.is_forced("triton"):
        return forced_fault("triton", where)
    cause = driver.fault
    return cause and Fault(cause.diagnosis, "triton", where, cause.replaces)


def remember_repair(kernel: Any, fault: Fault, how: str) -> None:
    """The compiled kernel stays in Triton's memory, but a strict scope must still refuse it."""
    history_of(kernel).repairs[current_device()] = fault, how


def current_device() -> int:
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0
