"""CUDA graphs on the simulated card."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

ADD_TO_FIRST = b"""
.version 7.0
.target sm_80
.address_size 64
.entry add_to_first(.param .u64 address, .param .f32 amount) {
    .reg .b64 %rd<2>;
    .reg .f32 %f<3>;
    ld.param.u64 %rd1, [address];
    ld.param.f32 %f1, [amount];
    ld.global.f32 %f2, [%rd1];
    add.f32 %f2, %f2, %f1;
    st.global.f32 [%rd1], %f2;
    ret;
}
"""


def driver_kernel():
    driver, module, function = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuModuleLoadData(ctypes.byref(module), ADD_TO_FIRST) == 0
    assert driver.cuModuleGetFunction(ctypes.byref(function), module, b"add_to_first") == 0

    def add_to_first(tensor, amount):
        values = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_float(amount)
        parameters = (ctypes.c_void_p * 2)(*map(ctypes.addressof, values))
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert driver.cuLaunchKernel(function, *[1] * 6, 0, stream, parameters, None) == 0
        values[1].value = 0  # a graph must have its own copy

    return add_to_first


def a_graph_computes_only_when_replayed():
    def model(x):
        heads = F.layer_norm(x.clone() @ x.T, (8,)).view(1, 1, 8, 8)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True), *x.max(1)

    x, steps = torch.zeros(8, 4, device="cuda"), torch.zeros(2, device="cuda")
    graph, side, add_to_first = torch.cuda.CUDAGraph(), torch.cuda.Stream(), driver_kernel()
    with torch.cuda.graph(graph):
        results, noise = model(x), torch.rand(4, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            steps += 1
            add_to_first(steps, 10)
        torch.cuda.current_stream().wait_stream(side)
    assert steps.tolist() == [0, 0]
    draws = set()
    for values in torch.randn(2, 8, 4):
        x.copy_(values)
        graph.replay()
        assert_close(results, model(values), check_device=False)
        draws.add(tuple(noise.tolist()))
    assert (steps.tolist(), len(draws)) == ([22, 2], 2)


def a_capture_refuses_to_wait():
    x, runtime, stream = torch.ones(1, device="cuda"), ctypes.CDLL(None), torch.cuda.Stream()
    handle, invalidated = ctypes.c_void_p(stream.cuda_stream), 901
    for wait in (x.item, x.cpu, torch.cuda.synchronize):
        assert runtime.cudaStreamBeginCapture(handle, 0) == 0  # torch's generator would not outlive a failed capture
        with torch.cuda.stream(stream), pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            wait()
        assert runtime.cudaStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p())) == invalidated
        runtime.cudaGetLastError()
