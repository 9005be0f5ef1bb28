"""Serving all of torch's own operators: which ones need it, and which get more than the plain way."""

import functools
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gpuguard._core.dispatcher import split_name

from . import libraries
from .host_call import copy_by_host, run_on_host
from .loan import Kernel, Loan
from .operators import Arguments, Operator, find_operator, map_tensors, tensors_in
from .transfers import HOST, are_alike, copy_alike, store

_NAMESPACES = ("aten", "quantized", "quantization")
_NEEDS_NO_KERNEL = re.compile(
    r"empty(_strided)?|resize_|_resize_output_|set_|is_set_to|record_stream|_local_scalar_dense|is_pinned|_pin_memory"
    r"|_efficientzerotensor|_fused_sdp_choice"
)
# These have no CUDA entry, yet reach CUDA code without dispatching again, or are called only for CPU tensors.
_ALSO_SERVED = re.compile(
    r"aten::(copy_|mode\.values|nanmean\.out|conj_physical_|_?convolution|convolution_backward|_scaled_dot_product_flash_attention_for_cpu(_backward)?)"
)
# Most operators of these layouts work on the dense tensors inside, and so are served already.
_OTHER_LAYOUTS = ("SparseCUDA", "SparseCsrCUDA", "NestedTensorCUDA", "QuantizedCUDA")
_LAUNCHES_FOR_OTHER_LAYOUTS = re.compile(
    r"(add|mul|addmm)_?|mm|bmm|mv|addmv|baddbmm|hspmm|sspaddmm|triangular_solve|sparse_sampled_addmm|index_select"
    r"|_coalesce|sparse_mask|_sparse_((log_)?softmax.*|mask_projection|sparse_matmul|sum_backward|csr_(sum|prod))"
    r"|_native_multi_head_attention|_transformer_encoder_layer_fwd|_transform_bias_rescale_qkv|to_padded_tensor"
    r"|dequantize|int_repr"
)
_TAKES_A_WHOLE_MODEL = re.compile(r"_fused_(adamw?|sgd|adagrad)_|_amp_foreach_non_finite_check_and_unscale_")
_RECURRENT_LAYERS = [
    f"aten::{name}.{form}" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")
]

_cudnn_switch = threading.RLock()


def serve_all(loan: Loan, devices: list[torch.device]) -> None:
    """`devices` are those on which cuBLAS is to be tried."""
    for name in _with_kernel("CUDA", also=_ALSO_SERVED):
        if name == "aten::copy_":
            loan.serve(name, _copy, is_free=_copies_without_kernel)
        elif name != libraries.WAY_TO_CUBLAS and name not in libraries.WAYS_TO_CUDNN:
            loan.serve(name, _kernel_for(name))
    for key in _OTHER_LAYOUTS:
        for name in _with_kernel(key):
            if _LAUNCHES_FOR_OTHER_LAYOUTS.fullmatch(split_name(name)[1]):
                loan.serve(name, key=key)
    for name in _RECURRENT_LAYERS:
        for key in ("AutogradCUDA", "CUDA"):  # inference mode skips the first
            loan.kernels.register(name, key, functools.partial(_without_cudnn, name))
    if not (devices and all(libraries.multiplies(device, torch.float32) for device in devices)):
        loan.serve(libraries.WAY_TO_CUBLAS)


def _with_kernel(key: str, also: re.Pattern[str] | None = None) -> Iterator[str]:
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, name, overload = split_name(qualified_name)
        if namespace not in _NAMESPACES or _NEEDS_NO_KERNEL.fullmatch(name):
            continue
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(qualified_name, key)
        if (has_kernel or (also and also.fullmatch(qualified_name))) and _computes(f"{namespace}::{name}", overload):
            yield qualified_name


def _computes(name: str, overload: str) -> bool:
    try:
        schema = torch._C._dispatch_find_schema_or_throw(name, overload).schema()
    except RuntimeError:  # a kernel may be registered for an operator that nobody has defined
        return False
    return not any(result.alias_info and not result.alias_info.is_write for result in schema.returns)  # no view


def _kernel_for(qualified_name: str) -> Kernel:
    _, name, overload = split_name(qualified_name)
    if name in libraries.PRODUCTS and overload in ("", "out"):
        return libraries.product
    if name.startswith("_foreach_"):
        return _foreach
    if _TAKES_A_WHOLE_MODEL.fullmatch(name):
        return _tensor_by_tensor
    return _KERNELS.get(name, run_on_host)


def _copies_without_kernel(arguments: Arguments) -> bool:
    target, source = arguments["self"], arguments["src"]
    return not (target.is_cuda and source.is_cuda) or are_alike(target, source)


def _copy(operator: Operator, arguments: Arguments) -> Tensor:
    target: Tensor = arguments["self"]
    source: Tensor = arguments["src"]
    if are_alike(target, source) or source._is_zerotensor() or target._is_zerotensor():
        return copy_alike(target, source, arguments.get("non_blocking", False))
    copy_by_host(target, source)
    return target


def _fill(operator: Operator, arguments: Arguments) -> Tensor:
    """The CPU's kernel fills one element, and the card repeats it."""
    target: Tensor = arguments["self"]
    host = {name: map_tensors(Tensor.cpu, value) for name, value in arguments.items() if name != "self"}
    if target.is_cuda:
        store(target, operator.op._op(torch.empty((), dtype=target.dtype, device=HOST), **host).expand(target.shape))
        return target
    return operator.op._op(target, **host)  # type: ignore[no-any-return]


def _foreach(operator: Operator, arguments: Arguments) -> Any:
    """torch's slow path calls an ordinary operator for each tensor, on any device."""
    return operator.call_kernel("CPU" if operator.has_kernel("CPU") else "CompositeExplicitAutograd", arguments)


def _tensor_by_tensor(operator: Operator, arguments: Arguments) -> None:
    """So that the host never holds a copy of the model."""
    lists = {name: value for name, value in arguments.items() if isinstance(value, list) and tensors_in(value)}
    if len({len(tensors) for tensors in lists.values()}) > 1:
        raise RuntimeError(f"The lists of tensors that {operator.qualified_name} takes must have the same length.")
    for tensors in zip(*lists.values(), strict=True):
        run_on_host(operator, arguments | {name: [tensor] for name, tensor in zip(lists, tensors, strict=True)})


def _without_cudnn(name: str, *args: Any, **kwargs: Any) -> Any:
    """cuDNN's recurrent layers have no CPU kernel. torch's own are made of operators that can be served."""
    operator = find_operator(name)
    with _cudnn_switch:
        was_enabled = torch._C._get_cudnn_enabled()
        torch._C._set_cudnn_enabled(False)
        try:
            return operator.call_kernel("CompositeImplicitAutograd", operator.bind(args, kwargs))
        finally:
            torch._C._set_cudnn_enabled(was_enabled)


_KERNELS: dict[str, Kernel] = {
    "fill_": _fill,
    "zero_": _fill,
    "convolution": libraries.convolution,
    "_convolution": libraries.convolution,
    "convolution_backward": libraries.convolution,
    **dict.fromkeys(("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"), lambda operator, arguments: False),
    # Only cuDNN's recurrent layers want their weights in one block.
    "_cudnn_rnn_flatten_weight": lambda operator, arguments: arguments["weight_arr"][0].new_empty(0),
}
