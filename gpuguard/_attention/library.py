"""What `function_guard` needs to know about an attention library whose API is plain functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuguard._core.record import Diagnosis

from .arguments import Arguments


class Inputs(NamedTuple):
    """What decides whether a library has a kernel for a call, in values that are constants to Dynamo."""

    device: torch.device
    dtype: torch.dtype
    head_size: int
    is_training: bool
    has_dropout: bool
    is_causal: bool

    def sample(self, *shape: int) -> Tensor:
        return torch.ones(*shape, self.head_size, device=self.device, dtype=self.dtype, requires_grad=self.is_training)


class Fallback(NamedTuple):
    """A valid call, of which nothing has been written."""

    run: Callable[[], Any]
    why_not: str = ""  # what in the call cannot be matched
    writes: bool = False  # `run` changes the caller's tensors, so the library must not be called after it


class Library:
    """One module of the library, whether it is installed or supplied."""

    site: str
    title: str
    functions: tuple[str, ...]
    known_parameters: frozenset[str]
    undeclared_parameters: tuple[str, ...] = ()  # honoured, although the library only lets `**kwargs` swallow them
    switch: str  # the one option that decides which kernels a call needs
    uses_triton = False
    limit_errors: tuple[type[Exception], ...]  # how it says that it has no kernel for some inputs

    # Why none of its kernels can run: it is absent, or does not load. A function, since describing it takes time.
    unusable: Callable[[], Diagnosis] | None = None

    def lead(self, parameters: tuple[str, ...]) -> str:
        """The parameter whose tensor stands for the call."""
        return parameters[0]

    def unknown_parameters(self, function: str, parameters: tuple[str, ...]) -> tuple[str, ...]:
        """Those of some later release. A call that sets one is refused."""
        return tuple(name for name in parameters if name not in self.known_parameters)

    def prepare(self, function: str, given: Arguments) -> Fallback:
        """Raise `Rejected` for invalid arguments. Dynamo traces this, and the result's `run`."""
        raise NotImplementedError

    def precheck(self, function: str, inputs: Inputs) -> Diagnosis | None:
        """A fault for which the kernel must not be tried, as it would end the process or fail only in backward."""
        return None

    def likely_limit(self, function: str, inputs: Inputs) -> Diagnosis | None:
        """A limit of the official builds. It counts only once the library has raised, as forks lift these limits."""
        return None

    def try_sample(self, function: str, original: Callable[..., Any], inputs: Inputs) -> None:
        """Make a small call, to raise now what a compiled graph would raise later."""

    def try_on_copies(self, original: Callable[..., Any], given: Arguments) -> None:
        """For a library that can fail after it has changed its inputs: make the call on copies."""

    def why_no_fallback_after_failure(self, given: Arguments) -> str:
        return ""
