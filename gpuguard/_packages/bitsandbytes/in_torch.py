"""bitsandbytes' native library, in torch. Its functions take the same addresses, and write the same formats."""

import ctypes
import functools
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from gpuguard._compat.toolkits import Release
from gpuguard._core.dynamo import untraced
from gpuguard._core.ladder import CannotApply, Detour, Fault
from gpuguard._machine.packages import installed_version

from . import blocks, int8, memory, optimizers
from .files import FIRST_IN_TORCH

_HOW = "bitsandbytes' kernels run as torch operators on the card, more slowly; the weights stay quantised"
_TYPES = {
    "fp32": torch.float32,
    "32": torch.float32,
    "fp16": torch.float16,
    "16": torch.float16,
    "bf16": torch.bfloat16,
}
_TYPE, _RULE = f"(?P<dtype>{'|'.join(_TYPES)})", "(?P<rule>adam|ademamix|momentum|rmsprop|adagrad|lion)"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    f"cquantize_blockwise_{_TYPE}(_(?P<kind>nf4|fp4))?": blocks.quantize,
    f"cdequantize_blockwise_{_TYPE}(_(?P<kind>nf4|fp4))?": blocks.dequantize,
    f"cgemm_4bit_inference_naive_{_TYPE}": blocks.times_vector,
    f"cgemm_4bit_{_TYPE}": blocks.times_matrix,
    "cint8_vector_quant": int8.quantize_rows,
    "cget_row_stats": int8.row_maxima,
    "cigemmlt_32": int8.product,
    "cdequant_mm_int32_fp16": int8.dequantize_product,
    f"c{_RULE}32bit_grad_{_TYPE}": optimizers.step_32bit,
    f"c{_RULE}_8bit_blockwise_grad_{_TYPE}": optimizers.step_8bit,
    "cget_managed_ptr": memory.allocate_paged,
    "cfill_(?P<kind>fp32|uint8)": memory.fill,
    "cprefetch|get_context": lambda *_: 0,
}


class InTorch:
    compiled_with_cuda = True  # libraries ask this before they put a quantised layer on the card

    def __init__(self, fault: Fault, cextension: ModuleType) -> None:
        self._fault, self._cextension = fault, cextension
        self._release = Release.parse(installed_version("bitsandbytes") or "0.0")

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        vars(self)[name] = function = getattr(self._for_the_cpu, name) if "_cpu" in name else self._serve(name)
        return function

    @functools.cached_property
    def _for_the_cpu(self) -> Any:
        library = next(Path(self._cextension.__file__ or "").parent.glob("libbitsandbytes_cpu.*"))
        return self._cextension.BNBNativeLibrary(ctypes.CDLL(str(library)))

    def _serve(self, name: str) -> Callable[..., Any]:
        kernel = self._find(name)

        def run(arguments: tuple[Any, ...]) -> Any:
            if kernel is None:
                raise CannotApply(f"nothing stands in for {name} of bitsandbytes {self._release}")
            with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), _disable_current_modes():
                return kernel(*(getattr(each, "value", each) for each in arguments))

        @untraced
        def call(*arguments: Any) -> Any:
            return self._fault.work_around(Detour("fallback", _HOW, functools.partial(run, arguments)))

        return call

    def _find(self, name: str) -> Callable[..., Any] | None:
        for pattern, function in _FUNCTIONS.items() if self._release >= FIRST_IN_TORCH else ():
            if found := re.fullmatch(pattern, name):
                settings: dict[str, Any] = found.groupdict()
                settings |= {"dtype": _TYPES[found["dtype"]]} if "dtype" in settings else {}
                settings |= {"release": self._release} if "rule" in settings else {}
                return functools.partial(function, **settings)
        return None
