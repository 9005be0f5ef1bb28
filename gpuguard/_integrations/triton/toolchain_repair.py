"""Compiling a kernel by the routes round a toolchain that does not fit. A repair is announced once it has worked."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from gpuguard._core.containment import contained
from gpuguard._core.errors import PrecheckFailed
from gpuguard._core.ladder import Fault
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis import messages
from gpuguard._diagnosis.checks.routes import Route, flags_lost_on_driver, list_routes
from gpuguard._diagnosis.checks.toolchain import Toolchain
from gpuguard._diagnosis.narrowing import with_exact_fix
from gpuguard._diagnosis.runtime import find_cause
from gpuguard._machine.ptxas import other_assemblers
from gpuguard._machine.triton_questions import ptxas_flags

from .active_route import active_route
from .history import remember_repair

_DRIVER_REFUSALS = (messages.PTX_REFUSED_BY_DRIVER, messages.NO_PTX_COMPILER_IN_DRIVER, messages.PTX_TOO_NEW_FOR_DRIVER)


class RouteFailed(Exception):
    """This route does not take this kernel. Another may."""


def plan_repair(chain: Toolchain, diagnosis: Diagnosis) -> ToolchainMismatch:
    with contained("triton", "working out the fix"):
        diagnosis = with_exact_fix(diagnosis)
    return ToolchainMismatch(chain, diagnosis, next(list_routes(chain, other_assemblers()), None))


@dataclass(frozen=True)
class ToolchainMismatch:
    """A toolchain that does not fit, and the first way round it, if there is one."""

    chain: Toolchain
    diagnosis: Diagnosis
    route: Route | None

    def is_avoided_by(self, options: dict[str, Any]) -> bool:
        """Whether the user's own options already work round the fault."""
        if self.diagnosis.code == "triton-too-old-for-gpu":  # by TRITON_OVERRIDE_ARCH
            return options.get("arch") not in (None, f"sm{self.chain.arch}")
        about_version = self.diagnosis.code in ("ptx-version-too-new", "toolkit-newer-than-triton")
        return about_version and options.get("ptx_version") is not None

    def check_allowed(self, name: str) -> Route:
        """Return the first route, or raise if there is none or the mode forbids it."""
        if self.route is None:
            raise PrecheckFailed(self.diagnosis)
        self._fault(name).check_allowed("repair", how=self.route.how)
        return self.route

    def announce(self, name: str, route: Route) -> None:
        self._fault(name).record_repair(route.how)

    def compile(self, compile: Callable[[Any, Any], Any], source: Any, target: Any, options: Any) -> Any:
        """`compile` is Triton's own, and takes the target and the options."""
        name, why, cause = getattr(source, "name", source), "", None
        for route in itertools.chain([self.check_allowed(name)], self._later_routes()):
            changed = None
            with contained("triton", "changing a kernel's target"):
                changed = _retarget(route, target, options or {})
            if changed is None:
                return compile(target, options)
            token = active_route.set(route)
            try:
                kernel = compile(*changed)
                has_worked = route.ptxas is not None or _driver_takes(kernel, route)
            except RouteFailed as failure:
                why, cause = str(failure), failure.__cause__
                continue
            finally:
                active_route.reset(token)
            if has_worked:
                self.announce(name, route)
            if hasattr(source, "fn"):
                with contained("triton", "remembering a repair"):
                    remember_repair(source.fn, self._fault(name), route.how)
            return kernel
        evidence = {**self.diagnosis.evidence, "no repair": why}
        try:
            raise PrecheckFailed(replace(self.diagnosis, evidence=evidence)) from cause
        finally:
            del cause  # its traceback holds this frame, whose callers hold the launch's tensors

    def _later_routes(self) -> Iterator[Route]:
        routes: list[Route] = []
        with contained("triton", "looking for another ptxas"):
            routes = [route for route in list_routes(self.chain, other_assemblers()) if route != self.route]
        yield from routes

    def _fault(self, name: str) -> Fault:
        return Fault(self.diagnosis, "triton", f"Triton kernel {name}, {self.chain.gpu}")


def _retarget(route: Route, target: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    options = {**options, "ptx_version": route.ptx_version.major * 10 + route.ptx_version.minor}
    if "arch" in options:
        options["arch"] = f"sm{route.ptx_arch}"
    return replace(target, arch=route.ptx_arch), options


def assemble(route: Route, ptx: str, options: Any, run_ptxas: Callable[[], bytes]) -> bytes:
    """What stands in the place of the kernel's cubin."""
    if route.ptxas is None:
        lost = ["its flags"]
        with contained("triton", "reading the flags for ptxas"):
            lost = flags_lost_on_driver(ptxas_flags(route.ptx_arch, options), route.ptx_version)
        if lost:
            raise RouteFailed(f"the driver's assembler cannot be given {' '.join(lost)}")
        return ptx.encode()  # the driver loads PTX text wherever it loads a cubin
    try:
        return run_ptxas()
    except Exception as error:
        if find_cause(error, "triton") is None:  # a bug in the kernel's inline assembly
            raise
        raise RouteFailed(f"ptxas {route.ptxas.cuda} refuses this kernel as PTX {route.ptx_version}") from error


def _driver_takes(kernel: Any, route: Route) -> bool:
    """Load the kernel now, since only that shows whether the driver can assemble it. False: it is too large to load."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized() and torch.cuda.get_device_capability() == divmod(route.gpu_arch, 10)):
        return True  # a compile ahead of time, or in one of Inductor's workers, whose parent does the loading
    try:
        kernel._init_handles()
    except sys.modules["triton"].OutOfResources:
        kernel.module = None  # so that the launch loads it again, and raises
        return False
    except RuntimeError as error:
        if refusal := next(filter(None, (message.find(error) for message in _DRIVER_REFUSALS)), None):
            raise RouteFailed(f"the driver refuses this kernel as PTX {route.ptx_version}: {refusal}") from error
        raise
    return True
