"""Python kernels in torch's dispatcher, which every caller passes: Python, torch.nn's C++ and TorchScript alike."""

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpuguard._core.dynamo import untraced

_WAITING_PACKAGES = sys.stdlib_module_names | {"zmq", "ipykernel"}
_FOR_ANY_DEVICE = ("CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd", "CompositeImplicitAutograd")


def backend_of(tensors: Sequence[torch.Tensor]) -> Any:
    """A fake tensor has a card's keys, and reaches the Meta kernel through those of its thread."""
    passed = torch._C.DispatchKeySet(torch._C.DispatchKey.PythonDispatcher)  # it counts as after every key
    keys = torch._C._dispatch_tls_local_include_set() - passed
    for tensor in tensors:
        keys |= torch._C._dispatch_keys(tensor)
    return (keys & torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)).highestPriorityTypeId()


def kernel_after_backend_select(operator: Any, tensors: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """Where a call goes after the BackendSelect key, the last one before the device's own kernel.

    `_op_dk` does not look among the kernels for any device, and crashes on a key that has no kernel.
    """
    name, own = operator.name(), backend_of(tensors)
    for key in (own, *(getattr(torch._C.DispatchKey, each) for each in _FOR_ANY_DEVICE)):
        if torch._C._dispatch_has_kernel_for_dispatch_key(name, key):
            return functools.partial(operator._op_dk, key)
    raise no_kernel(name, own.name)


def no_kernel(operator: str, backend: str) -> NotImplementedError:
    """torch's own error."""
    return NotImplementedError(f"Could not run '{operator}' with arguments from the '{backend}' backend.")


def other_threads_wait() -> bool:
    """Whether no other thread can be on its way into a kernel, which it would then find freed."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return all(
        # A thread's `run` may have called a torch function directly.
        frame.f_globals.get("__name__", "").partition(".")[0] in _WAITING_PACKAGES
        and (frame.f_code.co_name != "run" or "zmq" in frame.f_globals)
        for frame in frames.values()
    )


class Kernels:
    """Registrations, which last until `remove`. An operator is named as "aten::add.Tensor"."""

    def __init__(self) -> None:
        self._libraries: dict[str, Any] | None = {}  # by namespace
        self._operators: set[str] = set()

    def register(self, operator: str, key: str, kernel: Callable[..., Any]) -> None:
        self._register(operator, key, untraced(kernel))

    def retire(self, operator: str, key: str) -> None:
        """Let calls pass this key again. The kernel stays in memory, since it may be running on any thread."""
        self._register(operator, key, torch.library.fallthrough_kernel)

    def _register(self, operator: str, key: str, kernel: Callable[..., Any]) -> None:
        if self._libraries is None:
            return
        namespace, _, name = operator.partition("::")
        if namespace not in self._libraries:
            # Not torch.library.Library: it would claim the slots, and then refuse the program's own registrations.
            self._libraries[namespace] = torch._C._dispatch_library("IMPL", namespace, "")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # "Overriding a previously registered kernel"
            self._libraries[namespace].impl(name, key, kernel)
        self._operators.add(operator)
        _forget_table(operator)

    def remove(self) -> None:
        libraries, self._libraries = self._libraries or {}, None
        while libraries:
            if hasattr(library := libraries.popitem()[1], "reset"):
                library.reset()
            del library  # older releases unregister when the last reference goes
        for operator in self._operators:
            _forget_table(operator)


def split_name(operator: str) -> tuple[str, str, str]:
    """The namespace, name and overload."""
    namespace, _, rest = operator.partition("::")
    name, _, overload = rest.partition(".")
    return namespace, name, overload


def _forget_table(operator: str) -> None:
    """torch.compile has its own copy, for the operators that Python has looked up."""
    namespace, name, overload = split_name(operator)
    packet = vars(getattr(torch.ops, namespace)).get(name)
    if found := packet and vars(packet).get(overload or "default"):
        found._dispatch_cache.clear()
