"""The guard on torch's scaled_dot_product_attention: when it steps in. `kernel` is what it then does.

The function itself is never replaced. A kernel goes into the dispatcher only while a call might fail.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from gpuguard._borrowing.state import borrowing
from gpuguard._compat.architectures import parse_targets
from gpuguard._compat.attention import CHECKS_DTYPE_FROM, FIRST_FLASH, why_cutlass_unsupported
from gpuguard._compat.toolkits import Release
from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.dynamo import untraced
from gpuguard._core.patches import Patches
from gpuguard._core.state import ForkSafeLock
from gpuguard._machine.torch_build import imported_build

from .flash_support import lacks_flash

if TYPE_CHECKING:
    from gpuguard._core.dispatcher import Kernels

_lock = ForkSafeLock()
_site: _Site | None = None


def patch(torch: ModuleType, patches: Patches) -> None:
    global _site
    site = _site = _Site(torch, patches)
    if "sdpa" in policy.settings.forced:
        site.step_in("CUDA", "CPU")
    build = imported_build(torch)
    if build.cuda and not build.other_gpu:
        torch.cuda._lazy_call(site.check_gpus)


def on_forced() -> None:
    """Call this when the site becomes forced after torch was imported."""
    if _site is not None:
        _site.step_in("CUDA", "CPU")


def _watch_math_backend(patches: Patches) -> None:
    """Only the calls for which torch has chosen that backend pass here."""
    from gpuguard._core.dispatcher import Kernels

    def attend(*args: Any, **kwargs: Any) -> Any:
        from . import long_bfloat16

        return long_bfloat16.attend(patches, *args, **kwargs)

    kernels = Kernels()
    patches.on_undo(kernels.remove)
    for key in ("AutogradCUDA", "CUDA"):
        kernels.register("aten::_scaled_dot_product_attention_math", key, attend)


class _Site:
    def __init__(self, torch: ModuleType, patches: Patches) -> None:
        self._torch = torch
        self._patches: Patches | None = patches
        self._kernels: dict[str, Kernels] = {}  # by the device's dispatch key
        self._lasting: set[str] = set()
        patches.on_undo(self._end)
        borrowing.when_begun.append(self._serve_borrowed)
        if borrowing.fault:
            self._serve_borrowed()

    def _serve_borrowed(self) -> None:
        """torch's fused attention has no CPU kernel to borrow, and its math backend needs quadratic memory."""
        self.step_in("CUDA")

    def _end(self) -> None:
        borrowing.when_begun.remove(self._serve_borrowed)
        with _lock:
            self._patches = None
            while self._kernels:
                self._kernels.popitem()[1].remove()

    @untraced
    def check_gpus(self) -> None:
        """torch calls this as it starts CUDA, so the cards are those that this process really has."""
        torch, patches = self._torch, self._patches
        if patches is None:
            return
        with contained("sdpa", "checking the GPUs"):
            targets = parse_targets(torch._C._cuda_getArchFlags() or "")
            capabilities = map(torch.cuda.get_device_capability, range(torch._C._cuda_getDeviceCount()))
            arches = {major * 10 + minor for major, minor in capabilities}
            has_old, has_new = any(a < FIRST_FLASH for a in arches), any(a >= FIRST_FLASH for a in arches)
            may_pick_wrongly = has_new or Release.parse(torch.__version__) < CHECKS_DTYPE_FROM
            if (has_old and may_pick_wrongly) or any(why_cutlass_unsupported(targets, arch) for arch in arches):
                self.step_in("CUDA")
            elif any(lacks_flash(torch, arch) for arch in arches):
                self._watch_math_switch()
            if has_old and not borrowing.fault:
                _watch_math_backend(patches)
            if has_new:
                from . import cudnn_guard

                cudnn_guard.patch(patches)

    def _watch_math_switch(self) -> None:
        """torch finds no kernel only while its math backend is off, and every way to turn that off ends here."""

        def watch(switch: Callable[..., Any]) -> Callable[..., Any]:
            def set_sdp_use_math(*args: Any, **kwargs: Any) -> None:
                switch(*args, **kwargs)
                if self._torch._C._get_math_sdp_enabled():
                    self._step_out("CUDA")
                else:
                    self._register("CUDA")

            return untraced(set_sdp_use_math)

        if self._patches is not None:
            self._patches.wrap(self._torch._C, "_set_sdp_use_math", watch)
        if not self._torch._C._get_math_sdp_enabled():
            self._register("CUDA")

    def step_in(self, *device_keys: str) -> None:
        """Register our kernel for these devices until the process ends, whatever the backends' switches say."""
        self._lasting.update(device_keys)
        for key in device_keys:
            self._register(key)

    def _register(self, device_key: str) -> None:
        if device_key in self._kernels:
            return
        with contained("sdpa", "entering the dispatcher"):
            from . import kernel

            with _lock:
                if self._patches is not None and device_key not in self._kernels:
                    self._kernels[device_key] = kernel.register(device_key, self._patches)

    def _step_out(self, device_key: str) -> None:
        """With the math backend on again, calls need not pay for our kernel."""
        if device_key not in self._kernels or device_key in self._lasting:
            return
        with contained("sdpa", "leaving the dispatcher"):
            from gpuguard._core.dispatcher import other_threads_wait

            with _lock:
                if other_threads_wait() and (kernels := self._kernels.pop(device_key, None)):
                    kernels.remove()
