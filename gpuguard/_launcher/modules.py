"""The stand-ins for `cuda_utils` and `__triton_launcher`, with the functions that this release's source exports."""

import functools
import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from gpuguard._core.dynamo import skip_frame

from . import FIRST_DRIVER, calls, devices, driver, tensor_maps
from .launch import Launch
from .source import Unrecognised, check_vocabulary, exported_functions

UTILS, LAUNCHER = "cuda_utils", "__triton_launcher"

_LAUNCH = "_gpuguard_launch"
# The attributes of a CudaLauncher: those that give it work of its own, and the others.
_WORK = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")
_SETTINGS = re.compile(r"launch(_cooperative_grid|_pdl)?|num_ctas|\w+_scratch_align|arg_annotations|kernel_signature")


def stand_in(name: str, source: str) -> SimpleNamespace:
    """Raises `Unrecognised`. It starts no CUDA, so a compile worker or a process that will fork may ask."""
    try:
        driver.library().cuLaunchKernelEx  # noqa: B018
    except (OSError, AttributeError) as error:
        raise Unrecognised("that needs a driver for CUDA {}.{} or later".format(*FIRST_DRIVER)) from error
    if name == UTILS:
        return utils_for(source)
    launch = Launch(calls.call_of_one_signature(source))
    function = launch.as_in_c()
    setattr(function, _LAUNCH, launch)
    return SimpleNamespace(launch=function)


def utils_for(source: str) -> SimpleNamespace:
    check_vocabulary(source)
    known, exported = _known_functions(source), exported_functions(source)
    if new := [name for name, letters in exported.items() if letters not in known.get(name, {})]:
        raise Unrecognised(f"it has a new form of {', '.join(new)}")
    if "load_binary" not in exported:
        raise Unrecognised("it has no load_binary")
    if "launch" in exported:
        calls.check_common_launch(source)
    return SimpleNamespace(
        **{name: known[name][letters] for name, letters in exported.items()},
        # A launcher that Triton has built reads any object of this type as a C struct, so ours are of another.
        PyCUtensorMap=type("PyCUtensorMap", (), {}),
        PyKernelArg=calls.Annotation,
        ARG_CONSTEXPR=calls.CONSTEXPR,
        ARG_KERNEL=calls.KERNEL,
        ARG_TUPLE=calls.TUPLE,
    )


def _known_functions(source: str) -> dict[str, dict[str, Callable[..., Any]]]:
    """By name, and then by the format in which the C function parses its arguments."""
    tiled = tensor_maps.tiled_for_any_driver if "cuDriverGetVersion" in source else tensor_maps.tiled
    return {
        "load_binary": {"ss#ii": functools.partial(devices.load_binary, source)},
        "unload_module": {"K": devices.unload_module},
        "get_device_properties": {"i": functools.partial(devices.get_device_properties, source)},
        "get_device_capability": {"i": devices.get_device_capability},
        "get_current_device": {"": devices.get_current_device},
        "set_current_device": {"i": driver.enter_primary_context},
        "get_default_stream": {"i": devices.get_default_stream},
        "is_stream_capturing": {"K": devices.is_stream_capturing},
        "cuOccupancyMaxActiveClusters": dict.fromkeys(("Kiiii", "Kii"), devices.max_active_clusters),
        "set_printf_fifo_size": {"l": devices.set_printf_fifo_size},
        "fill_1d_tma_descriptor": dict.fromkeys(("KKiiy*", "KKiiK"), tensor_maps.fill_1d),
        "fill_2d_tma_descriptor": dict.fromkeys(("KKKiiiy*", "KKKiiiK"), tensor_maps.fill_2d),
        "fill_tma_descriptor": {"KKiiiOOO": tensor_maps.fill, "KiiiOOOi": tiled},
        "fill_tma_descriptor_tiled": {"KiiiOOOi": tiled},
        "fill_tma_descriptor_im2col": dict.fromkeys(("KiiiOOOiOOiiO", "KiiiOOOiOOO"), tensor_maps.im2col),
        "build_signature_metadata": {"O": functools.partial(_Signature, source)},
        "launch": {"iiiKKpp(iii)OOOOOOy*O": _launch_by_signature},
    }


class _Signature:
    """Triton keeps one for each kernel and hands it to every launch, so it can hold that kernel's function."""

    def __init__(self, source: str, types: Sequence[str]) -> None:
        for name in types:
            calls.kind_of(name)
        self._source, self._types = source, list(types)
        self.launch: Callable[[tuple[Any, ...]], None] | None = None

    def described(self, annotations: Sequence[calls.Annotation]) -> Launch:
        """Only the launcher knows which arguments are tuples and constants."""
        launch = Launch(calls.call_of_annotations(annotations, self._types, self._source))
        self.launch = launch.as_in_c(takes_a_tuple=True)
        return launch


@skip_frame
def _launch_by_signature(*args: Any) -> None:  # (..., annotations, signature, the kernel's arguments)
    signature = args[-2]
    if signature.launch is None:
        signature.described(args[-3])
    signature.launch(args)


def shorten(launcher: Any) -> None:
    """Leave out the Python of a CudaLauncher that has nothing to add, which wins back what ctypes costs."""
    state, kind = vars(launcher), type(launcher)
    is_idle = all(not value if name in _WORK else _SETTINGS.fullmatch(name) for name, value in state.items())
    is_tritons = kind.__call__.__code__.co_filename.endswith("driver.py")  # and not a profiler's
    if not (is_idle and is_tritons):
        return
    launch = getattr(launcher.launch, _LAUNCH, None)  # Triton wraps that of a kernel with descriptors
    if launcher.launch is _launch_by_signature:
        launch = launcher.kernel_signature.described(launcher.arg_annotations)
    if launch:
        launcher.__class__ = type(kind.__name__, (kind,), {"__call__": staticmethod(launch.direct(launcher))})
