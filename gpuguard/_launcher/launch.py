"""The launch itself: a function written for the kernel's signature, and a general one behind it.

The written one takes the usual launch with one `struct` call and one call of the driver. Whatever it cannot take as
it is, it leaves to the general one before anything is launched, so only that has to convert and fail as Triton does.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from gpuguard._core.dynamo import skip_frame, untraced

from . import driver
from .arguments import POINTER, TENSOR_MAP, address_of
from .block import Block, Layout
from .calls import DIRECT_HEADER, SCRATCH, LaunchForm, Parameter

_ABSENT_FLAGS = {"launch_cooperative_grid": 0, "launch_pdl": 0}  # in the releases that have none
_KEY = ("_function", "kernel_metadata", *_ABSENT_FLAGS)

_WRITTEN = """
def launch({arguments}):
    try:
        {pattern} = args
    except (TypeError, ValueError):
        launch_enter_hook = unread
    if launch_enter_hook is not None and (type(launch_enter_hook) is not HookChain or launch_enter_hook.calls):
        if launch_enter_hook is unread:
            return launch_generally(args, False)
        launch_enter_hook(launch_metadata)
    try:
        block = local.block
        is_usual = block.key == ({key}) and gridX > 0 and gridY > 0 and gridZ > 0
        if is_usual:
            device = block.device
            if block.cluster:
                gridX, gridY, gridZ = block.in_blocks(gridX, gridY, gridZ)
            pack_into(block.memory, 0, {values} gridX, gridY, gridZ, block.geometry, _stream)
    except Exception:
        is_usual = False
    if not is_usual:
        return launch_generally(args, True)
    if status := launch_kernel(block.config, block.function, block.parameters, None):
        block.recover(status)
    if launch_exit_hook is not None and (type(launch_exit_hook) is not HookChain or launch_exit_hook.calls):
        launch_exit_hook(launch_metadata)
"""


class Launch:
    """One kernel's. The ways into it share each thread's block."""

    def __init__(self, call: LaunchForm) -> None:
        self._call, self._layout, self._local = call, Layout(call), threading.local()

    def as_in_c(self, *, takes_a_tuple: bool = False) -> Callable[..., None]:
        """It takes what the C function does."""
        return self._function(self._call.pattern, takes_a_tuple, self._launch_generally, _ABSENT_FLAGS)

    def direct(self, launcher: Any) -> Callable[..., None]:
        """It takes what Triton's CudaLauncher does, and stands for one that would only pass that on."""
        through_triton = functools.partial(type(launcher).__call__, launcher)
        hook = DIRECT_HEADER.index("launch_enter_hook")

        @untraced
        def launch_generally(args: tuple[Any, ...], has_entered: bool) -> None:
            through_triton(*((*args[:hook], None, *args[hook + 1 :]) if has_entered else args))

        constants = {name: getattr(launcher, name, 0) for name in _ABSENT_FLAGS} | dict.fromkeys(SCRATCH)
        return self._function(", ".join([*DIRECT_HEADER, self._call.own_pattern]), False, launch_generally, constants)

    def _function(
        self, pattern: str, takes_a_tuple: bool, launch_generally: Callable[..., None], constants: Mapping[str, Any]
    ) -> Callable[..., None]:
        torch = sys.modules.get("torch")
        namespace: dict[str, Any] = {
            **constants,
            "__name__": __name__,
            "HookChain": getattr(sys.modules.get("triton.knobs"), "HookChain", None),
            "tensors": {torch.Tensor, torch.nn.Parameter} if torch else set(),
            "unread": object(),
            "local": self._local,
            "address_of": address_of,
            "content_of_map": self._call.content_of_map,
            "pack_into": self._layout.pack_into,
            "launch_kernel": driver.library().cuLaunchKernelEx,
            "launch_generally": launch_generally,
        }
        exec(_written(pattern, self._call.parameters, takes_a_tuple), namespace)
        launch: Callable[..., None] = namespace["launch"]
        return skip_frame(launch)

    @untraced
    def _launch_generally(self, args: tuple[Any, ...], has_entered: bool) -> None:
        driver.ensure_context()
        given: dict[str, Any] = _ABSENT_FLAGS | self._call.read(args)
        if not has_entered and given["launch_enter_hook"] is not None:
            given["launch_enter_hook"](given["launch_metadata"])
        values = [self._value(parameter, given[parameter.name]) for parameter in self._call.parameters]
        block, key = getattr(self._local, "block", None), tuple(given[name] for name in _KEY)
        if block is None or block.key != key:
            block = self._local.block = Block(self._layout, self._call.source, key)
        x, y, z = block.in_blocks(given["gridX"], given["gridY"], given["gridZ"])
        self._layout.pack_into(block.memory, 0, *values, x, y, z, block.geometry, given["_stream"])
        if x * y * z > 0:
            driver.check(block.launch())
        if given["launch_exit_hook"] is not None:
            given["launch_exit_hook"](given["launch_metadata"])

    def _value(self, parameter: Parameter, given: Any) -> Any:
        if parameter.kind is POINTER:
            return address_of(given, parameter.position)
        return self._call.content_of_map(given) if parameter.kind is TENSOR_MAP else parameter.kind.c_type(given).value


@functools.lru_cache(maxsize=256)
def _written(pattern: str, parameters: tuple[Parameter, ...], takes_a_tuple: bool) -> CodeType:
    values = "".join(f"{_expression(parameter)}, " for parameter in parameters)
    arguments = "args" if takes_a_tuple else "*args"
    text = _WRITTEN.format(arguments=arguments, pattern=pattern, key=", ".join(_KEY), values=values)
    return compile(text, "<gpuguard's launcher>", "exec")


def _expression(parameter: Parameter) -> str:
    name = parameter.name
    if parameter.kind is not POINTER:
        return f"content_of_map({name})" if parameter.kind is TENSOR_MAP else name
    if name in SCRATCH:
        return f"0 if {name} is None else address_of({name}, None)"
    # Only the driver can tell whether pinned memory or another card's is within reach.
    is_on_this_card = f"type({name}) in tensors and {name}.get_device() == device"
    return f"{name}.data_ptr() if {is_on_this_card} else address_of({name}, None)"
