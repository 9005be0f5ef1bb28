"""Putting borrowed kernels into torch's dispatcher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch

from gpuguard._core.dispatcher import Kernels
from gpuguard._core.ladder import CannotApply

from .host_call import run_on_host
from .operators import Arguments, Operator, find_operator
from .subclasses import PlainArguments

Kernel = Callable[[Operator, Arguments], Any]


class Terms(Protocol):
    """What the guard that takes out a loan decides."""

    def permit(self) -> None:
        """Called before each use of a borrowed kernel. It tells the user, or raises if the call may not go on."""

    def refusal(self, why: str) -> Exception:
        """The error for a call that cannot be served."""


def as_native_kernel(kernel: Kernel, operator: Operator, arguments: Arguments) -> Any:
    """A native kernel is seen by no mode, and what it calls is not cast."""
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        plain = PlainArguments(arguments)
        return plain.restored(kernel(operator, plain.arguments))


class Loan:
    """The operators that one guard serves. They hide the kernels that were registered before, until `end`."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self.kernels = Kernels()

    def serve(
        self,
        qualified_name: str,
        kernel: Kernel = run_on_host,
        key: str = "CUDA",
        is_free: Callable[[Arguments], bool] | None = None,
    ) -> None:
        """`is_free` picks the calls that torch makes without a kernel, and that therefore need no permission."""

        def permitted(operator: Operator, arguments: Arguments) -> Any:
            try:
                if not (is_free and is_free(arguments)):
                    self._permit()
                return kernel(operator, arguments)
            except CannotApply as reason:
                raise self._terms.refusal(str(reason)) from None

        def borrowed(*args: Any, **kwargs: Any) -> Any:
            operator = find_operator(qualified_name)
            return as_native_kernel(permitted, operator, operator.bind(args, kwargs))

        self.kernels.register(qualified_name, key, borrowed)

    def _permit(self) -> None:
        self._terms.permit()
        if torch._C._cuda_isCurrentStreamCapturing():
            raise CannotApply("a CUDA graph cannot record work that is done on the CPU")

    def end(self) -> None:
        self.kernels.remove()
