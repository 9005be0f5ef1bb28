"""What happens to a call of an attention library's function that is not yet known to work."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from gpuguard._core import policy
from gpuguard._core.containment import contained, log_own_bug
from gpuguard._core.dynamo import untraced
from gpuguard._core.ladder import CannotApply, Detour, Fault, forced_fault, has_outer_fallback
from gpuguard._core.record import Diagnosis
from gpuguard._core.state import BoundedCache
from gpuguard._diagnosis.runtime import find_cause
from gpuguard._recovery import find_fault

from .arguments import Arguments, Parameters, Rejected
from .blocks import BadLengths
from .faults import describe, is_the_programs_own, name_device
from .first_order import own_autograd
from .library import Fallback, Inputs, Library

_UNKNOWN: Any = object()


def inputs_of(given: Arguments, lead: str) -> Inputs:
    """Dynamo traces this. A reentrant checkpoint runs a call without gradients and then with them, and two kernels
    would drop different weights, so dropout counts as training."""
    tensor, has_dropout, needs_gradient = given[lead], False, False
    if given.get("dropout_p"):
        has_dropout = True
    for value in given.values():
        needs_gradient = needs_gradient or (isinstance(value, Tensor) and value.requires_grad)
    is_training = has_dropout or (needs_gradient and torch.is_grad_enabled())
    is_causal = given.get("is_causal") is True
    return Inputs(tensor.device, tensor.dtype, tensor.shape[-1], is_training, has_dropout, is_causal)


def _options(given: Arguments) -> Hashable:
    """Whatever a build may lack a kernel for. Lengths are left out, since they never repeat."""
    return tuple(
        [value if type(value) in (str, tuple) else isinstance(value, Tensor) or bool(value) for value in given.values()]
    )


class _OwnBug(Exception):
    pass


class GuardedFunction:
    def __init__(self, library: Library, name: str, original: Callable[..., Any]) -> None:
        self.library, self.name, self.original = library, name, original
        self.parameters = Parameters(original)
        self.lead = library.lead(self.parameters.names)
        self.unknown_parameters = library.unknown_parameters(name, self.parameters.names)
        self.forcing_sites = frozenset({library.site, *(["triton"] if library.uses_triton else [])})
        self.how = f"{library.title}'s attention runs on torch's own, with the same values and gradients up to rounding"
        # By the hot path's kind of call. False: some calls of that kind fail, so each needs a closer look.
        self.is_healthy: BoundedCache[Hashable, bool] = BoundedCache()
        self._prechecked: BoundedCache[Inputs, Fault | None] = BoundedCache()
        self._tried: BoundedCache[Hashable, Fault | None] = BoundedCache()

    def is_forced(self) -> bool:
        return any(map(policy.is_forced, self.forcing_sites)) and policy.is_guarded(self.library.site)

    @untraced
    def call_with_checks(self, args: tuple[Any, ...], kwargs: Arguments, kind: Hashable) -> Any:
        given, fault = self._bind(args, kwargs, kind), None
        if given is None:
            return self.original(*args, **kwargs)
        variant: Hashable = None
        with contained(self.library.site, "checking a call"):
            inputs = inputs_of(given, self.lead)
            fault = self._forced(inputs) or self._precheck(inputs)
            if fault is None:
                variant = (inputs, _options(given))
                fault = self._tried.get(variant)
        if fault is not None:
            return self._fall_back(fault, given, lambda: self.original(*args, **kwargs))
        if variant is None:
            return self.original(*args, **kwargs)
        has_run_on_inputs = False
        try:
            with self._as_a_whole():
                if variant not in self._tried:
                    self.library.try_on_copies(self.original, given)
                has_run_on_inputs = True
                result = self.original(*args, **kwargs)
        except Exception as error:
            failure = error
        else:
            self._remember_success(kind, inputs, variant)
            return result
        try:
            return self.recover(failure, args, kwargs, kind, has_run_on_inputs=has_run_on_inputs)
        finally:
            del failure  # its traceback holds this frame, and so the tensors

    @untraced
    def recover(
        self, error: Exception, args: tuple[Any, ...], kwargs: Arguments, kind: Hashable, *, has_run_on_inputs: bool
    ) -> Any:
        try:
            given, fault, why_not = self._bind(args, kwargs, kind), None, ""
            if given is not None:
                with contained(self.library.site, "diagnosing an error"):
                    fault = self._diagnose(error, inputs_of(given, self.lead))
                    why_not = self.library.why_no_fallback_after_failure(given) if has_run_on_inputs else ""
            if given is None or fault is None:
                raise error
            return self._fall_back(fault, given, None, error, why_not, kind)
        finally:
            del error

    def fault_in_graph(self, inputs: Inputs) -> Fault | None:
        if fault := self._forced(inputs) or self._precheck(inputs):
            return fault
        if inputs not in self._tried:
            self._tried.remember(inputs, self._try_sample(inputs))
        return self._tried.get(inputs)

    def prepare_or_raise(self, given: Arguments) -> Fallback:
        """Dynamo traces this, and reports a `Rejected` in its own way."""
        fallback = self.library.prepare(self.name, given)
        for name in self.unknown_parameters:
            value, default = given[name], self.parameters.defaults.get(name, _UNKNOWN)
            if isinstance(value, Tensor) or value != default:
                return Fallback(fallback.run, f"the argument {name}")
        return fallback

    def _bind(self, args: tuple[Any, ...], kwargs: Arguments, kind: Hashable) -> Arguments | None:
        """None: the call is the library's business alone."""
        if kind is None or not policy.is_guarded(self.library.site):
            return None
        given = self.parameters.bind(args, kwargs, self.library.undeclared_parameters)
        return given if given and isinstance(given[self.lead], Tensor) else None

    def _where(self, inputs: Inputs) -> str:
        return f"{self.name}, {name_device(inputs.device)}"

    def _forced(self, inputs: Inputs) -> Fault | None:
        return forced_fault(self.library.site, self._where(inputs)) if self.is_forced() else None

    def _precheck(self, inputs: Inputs) -> Fault | None:
        fault: Fault | None = self._prechecked.get(inputs, _UNKNOWN)
        if fault is not _UNKNOWN:
            return fault
        library, replaces = self.library, self.library.limit_errors[0]
        diagnosis: Diagnosis | None
        if library.unusable:
            diagnosis = library.unusable()
        elif inputs.device.type in ("cpu", "mps"):
            summary = f"{library.title} has no kernel for tensors on the {inputs.device.type} device."
            fix = "Move the tensors to an NVIDIA GPU, or call torch's scaled_dot_product_attention."
            diagnosis = describe("attention-inputs-unsupported", summary, fix)
        else:
            with _outside_the_job():
                diagnosis = library.precheck(self.name, inputs)
        fault = Fault(diagnosis, library.site, self._where(inputs), replaces) if diagnosis else None
        return self._prechecked.remember(inputs, fault)

    def _try_sample(self, inputs: Inputs) -> Fault | None:
        if not (self.library.uses_triton or self.library.likely_limit(self.name, inputs)):
            return None
        try:
            with _outside_the_job(), self._as_a_whole():
                self.library.try_sample(self.name, self.original, inputs)
        except Exception as error:
            return self._diagnose(error, inputs)
        return None

    @contextlib.contextmanager
    def _as_a_whole(self) -> Iterator[None]:
        token = has_outer_fallback.set(self.library.uses_triton)
        try:
            yield
        finally:
            has_outer_fallback.reset(token)

    def _diagnose(self, error: Exception, inputs: Inputs) -> Fault | None:
        def diagnose(error: Exception) -> Diagnosis | None:
            known = find_cause(error, self.library.site)
            may_be_a_limit = type(error) in self.library.limit_errors and not is_the_programs_own(error)
            limit = self.library.likely_limit(self.name, inputs) if may_be_a_limit else None
            return limit if limit and (known is None or known.code == limit.code) else known

        return find_fault(error, self.library.site, self._where(inputs), diagnose)

    def _remember_success(self, kind: Hashable, inputs: Inputs, variant: Hashable) -> None:
        with contained(self.library.site, "checking a call"):
            self._tried.remember(variant, None)
            if kind not in self.is_healthy:  # the kind does not say whether a tensor requires a gradient
                in_training = inputs._replace(is_training=inputs.is_training or torch.is_grad_enabled())
                self.is_healthy.remember(kind, self._precheck(in_training) is None)

    def _fall_back(
        self,
        fault: Fault,
        given: Arguments,
        call_library: Callable[[], Any] | None,
        cause: Exception | None = None,
        why_not: str = "",
        kind: Hashable = None,
    ) -> Any:
        """Either the library has not been called, or it has raised `cause`."""
        try:
            try:
                with self._own_step("reading the arguments"):
                    fallback = self.prepare_or_raise(given)
                    if cause is not None:
                        self.is_healthy.remember(kind, False)
                        self._tried.remember((inputs_of(given, self.lead), _options(given)), fault)
                step = Detour("fallback", self.how, lambda: self._run(fallback, why_not or fallback.why_not))
                return fault.work_around(step, cause=cause)
            except Rejected as user_error:
                if cause is None or str(user_error) not in str(cause):
                    cause, call_library = user_error.kind(str(user_error)), None
            except _OwnBug:
                pass
            if call_library:
                return call_library()
            assert cause is not None
            raise cause
        finally:
            del cause

    def _run(self, fallback: Fallback, why_not: str) -> Any:
        if why_not:
            raise CannotApply(f"the fallback cannot match {why_not}")
        if fallback.writes:
            return fallback.run()
        with self._own_step("the fallback"):
            return fallback.run()

    @contextlib.contextmanager
    def _own_step(self, step: str) -> Iterator[None]:
        try:
            yield
        except (Rejected, BadLengths):
            raise
        except Exception as error:
            if is_the_programs_own(error):
                raise
            log_own_bug(error, self.library.site, step)
            raise _OwnBug from None


@contextlib.contextmanager
def _outside_the_job() -> Iterator[None]:
    """For a sample call: real tensors, and nothing that a checkpoint or a tracer would see."""
    with _disable_current_modes(), own_autograd():
        yield
