"""What a launch returns. Libraries keep Triton's CompiledKernel, and launch it again without binding arguments."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from gpuguard._core.dynamo import untraced

_DEFAULT_OPTIONS = {"num_warps": 4, "num_stages": 3, "num_ctas": 1}


class KeptKernel:
    """It has CompiledKernel's ways of launching. No code was compiled, so it uses no registers or shared memory."""

    function = module = packed_metadata = launch_enter_hook = launch_exit_hook = None
    n_regs = n_spills = 0

    def __init__(
        self,
        kernel: Any,
        arguments: Mapping[str, Any],
        options: Mapping[str, Any],
        launch: Callable[[Sequence[int], dict[str, Any]], object],
    ) -> None:
        """`launch` gets the grid and all arguments by name, with the constexprs of the first launch."""
        self.name = kernel.__name__
        self.metadata = SimpleNamespace(**{**_DEFAULT_OPTIONS, **options, "name": self.name, "shared": 0})
        self.asm: dict[str, str] = {}
        self._names = list(kernel.arg_names)
        self._constexprs = {p.name: arguments[p.name] for p in kernel.params if p.is_constexpr}
        self._launch = launch

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return functools.partial(self._relaunch, grid)

    def run(self, x: int, y: int, z: int, stream: int | None, *rest: Any) -> None:
        """The five arguments after the stream are the binary, its metadata and the profiler's hooks."""
        self._relaunch((x, y, z), *rest[5:], stream=stream)

    def launch_metadata(self, grid: Any, stream: Any, *args: Any) -> None:
        return None

    def _init_handles(self) -> None:
        """Libraries call this to load the binary."""

    @untraced
    def _relaunch(self, grid: Sequence[int], /, *args: Any, stream: int | None = None) -> None:
        names = self._names
        if len(args) != len(names):  # up to Triton 3.2, constexprs are left out
            names = [name for name in names if name not in self._constexprs]
        if len(args) != len(names):
            raise TypeError(f"Triton kernel {self.name} takes {len(self._names)} arguments ({len(args)} given)")
        given = dict(zip(names, args, strict=True)) | self._constexprs
        with _on_stream(stream):
            self._launch(grid, {name: given[name] for name in self._names})


def _on_stream(handle: int | None) -> contextlib.AbstractContextManager[Any]:
    cuda = sys.modules["torch"].cuda
    if handle is None or not cuda.is_initialized() or handle == cuda.current_stream().cuda_stream:
        return contextlib.nullcontext()
    stream = cuda.ExternalStream(handle) if handle else cuda.default_stream()
    context: contextlib.AbstractContextManager[Any] = cuda.stream(stream)
    return context
