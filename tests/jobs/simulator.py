"""What the simulated card refuses and allows, with no guard."""

import ctypes
import os
import traceback

import pytest
import torch
from torch.testing import assert_close

from tests.jobs.simulator_attention import (  # noqa: F401
    packed_attention_is_right,
    vllms_paged_attention_is_right,
    xformers_block_diagonal_biases_are_right,
)
from tests.jobs.simulator_graphs import a_capture_refuses_to_wait, a_graph_computes_only_when_replayed  # noqa: F401
from tests.jobs.simulator_memory import (  # noqa: F401
    copies_and_fills_keep_to_their_allocation,
    the_bus_counts_its_bytes,
    the_host_cannot_touch_the_card,
)

FP8_PRODUCT = b"""
.version %s
.target sm_89
.address_size 64
.entry product() {
    .reg .b32 a<4>, b<2>;
    .reg .f32 c<4>;
    mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {c0, c1, c2, c3}, {a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3};
    ret;
}
"""


def load_ptx(*versions):
    """The driver's status for a body that needs PTX 8.4."""
    load = ctypes.CDLL("libcuda.so.1").cuModuleLoadData
    return [load(ctypes.byref(ctypes.c_void_p()), FP8_PRODUCT % version.encode()) for version in versions]


def passes_in_a_fork(function):
    if not (child := os.fork()):
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def cuda_works_in_a_fork_until_the_parent_starts_it():
    """This must come before any other scenario that starts CUDA."""
    start, not_initialized = ctypes.CDLL("libcuda.so.1").cuInit, 3

    def compute():
        assert (torch.ones(2, device="cuda") + 1).tolist() == [2, 2]

    def be_refused():
        assert start(0) == not_initialized
        with pytest.raises(RuntimeError, match="driver initialization failed"):
            compute()

    assert passes_in_a_fork(compute)
    assert start(0) == 0  # behind torch's back, so that it is the driver that refuses
    assert passes_in_a_fork(be_refused)


def host_checks_refuse_what_the_cpu_takes():
    true = torch.ones((), dtype=torch.bool)
    if hasattr(torch.ops.aten._assert_async, "msg") and torch.__version__ >= "2.6":
        torch._assert_async(true, "long " * 60)
        with pytest.raises(RuntimeError, match="Message length"):
            torch._assert_async(true.cuda(), "long " * 60)
    integers = torch.ones(2, 2, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        integers.cuda() @ integers.cuda()


def a_dry_run_changes_nothing():
    def program(x):
        x = x.clone()
        torch._foreach_add_([x[0], x[:, 1]], 1)  # strides that differ send it through add_, one tensor at a time
        x.index_put_((x[:, 0].argsort()[:2],), x[:2].clone(), accumulate=True)
        x.cumsum_(1)
        return x, x[x > 1], x.nonzero(), x.unique(), x @ x.T, x.median(), torch.cat([x, x]).topk(2).values

    x = torch.randn(4, 5)
    assert_close(program(x.cuda()), program(x), check_device=False)
    draws = []
    for _ in range(2):  # only the first has a dry run
        torch.manual_seed(0)
        draws.append([torch.randn(3, 7, device="cuda"), torch.nn.functional.dropout(x.cuda()), torch.rand(3).cuda()])
    assert_close(*draws)


def a_model_trains():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 16), layer, torch.nn.Conv1d(5, 4, 3), torch.nn.BatchNorm1d(4))
    tokens, gradients = torch.randint(9, (3, 5)), []
    for device in ("cpu", "cuda"):
        model.zero_grad()
        model.to(device)(tokens.to(device)).sin().sum().backward()
        gradients.append([parameter.grad.cpu().clone() for parameter in model.parameters()])
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def half_precision_norms_keep_float32_statistics():
    x = torch.randn(4, 4, 4, 4)
    for norm in (torch.nn.BatchNorm2d(4), torch.nn.LayerNorm(4), torch.nn.GroupNorm(2, 4), torch.nn.LazyLinear(4)):
        gradients = []
        for dtype in (torch.float32, torch.bfloat16):
            leaf = x.to("cuda", dtype).requires_grad_()
            norm.to("cuda", dtype)(leaf).sin().sum().backward()
            gradients.append(leaf.grad.float())
        assert_close(*gradients, atol=0.1, rtol=0.1)


def sparse_tensors_compute():
    def program(device):
        torch.manual_seed(0)
        table = torch.nn.Embedding(6, 4, sparse=True).to(device)
        optimizers = torch.optim.SparseAdam(table.parameters()), torch.optim.SGD(table.parameters(), 0.1)
        for optimizer in optimizers:  # the second step adds to the first one's gradient
            table(torch.tensor([4, 1, 4], device=device)).sin().sum().backward()
            optimizer.step()
        gradient, weight = table.weight.grad, table.weight.detach()
        coo, csr = weight.relu().to_sparse(), weight.relu().to_sparse_csr()
        sparse = [gradient.coalesce(), coo * coo, coo + coo, torch.sparse.softmax(coo, 1), csr * 2, csr.to_sparse()]
        return [weight, coo @ weight.T, csr @ weight[0], *(tensor.to_dense() for tensor in sparse)]

    assert_close(program("cuda"), program("cpu"), check_device=False)


def double_what_arrives(connection):
    tensor, event = connection.recv()
    event.synchronize()
    tensor *= 2
    del tensor
    connection.send("done")


def tensors_pass_between_processes():
    """This must come before any scenario that starts CUDA."""

    def share():
        ours, theirs = torch.multiprocessing.Pipe()
        child = torch.multiprocessing.get_context("fork").Process(target=double_what_arrives, args=(theirs,))
        child.start()
        theirs.close()
        tensor, event = torch.arange(6.0, device="cuda"), torch.cuda.Event(interprocess=True)
        event.record()
        ours.send((tensor[2:], event))
        assert ours.recv() == "done"
        assert tensor.tolist() == [0, 1, 4, 6, 8, 10]
        with pytest.raises(RuntimeError, match=r"invalid (device context|resource handle)"):
            torch.UntypedStorage._new_shared_cuda(*tensor.untyped_storage()._share_cuda_())

    assert passes_in_a_fork(share)


def use_the_allocator():
    x = torch.arange(1 << 23, device="cuda")
    assert (x + x)[-1].item() == 2 * (len(x) - 1)
    assert torch.cuda.max_memory_allocated() >= 2 * torch.cuda.memory_allocated() == 2 << 26
    expandable = torch.cuda.get_allocator_backend() == "native" and torch.cuda.memory_snapshot()[0]["is_expandable"]
    with pytest.raises(torch.cuda.OutOfMemoryError):
        torch.empty(1 << 40, device="cuda")
    del x
    the_host_cannot_touch_the_card()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    assert free == total
    return [torch.cuda.get_allocator_backend(), expandable]


def cards_that_torch_runs_on():
    found = {}
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        try:
            found[major * 10 + minor] = (torch.ones(1, device=index) + 1).item() == 2
        except RuntimeError as error:
            found[major * 10 + minor] = "no kernel image" not in str(error) and str(error)
    return found
