"""Borrowed kernels where the CPU's differ from a card's, and where copies could go wrong."""

import copy
import ctypes
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gpuguard  # noqa: F401

HALVES = (torch.float16, torch.bfloat16)


def data(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def error_of(got, exact):
    return ((got.detach().cpu().double() - exact).norm() / exact.norm().clamp(min=1e-30)).item()


def bus_bytes():
    counters = (ctypes.c_uint64.in_dll(ctypes.CDLL(None), f"simgpu_bytes_to_{side}") for side in ("card", "host"))
    return sum(counter.value for counter in counters)


def assert_like_float64(module, *inputs, dtype=torch.float32, within=1e-4, pick=lambda result: result):
    """Its result, the gradients of its inputs and weights, and its buffers afterwards."""
    seen = []
    module.to(dtype)
    for device, kind in (("cuda", dtype), ("cpu", torch.float64)):
        placed = copy.deepcopy(module).to(device, kind)
        given = [
            x.to(dtype).to(device, kind).requires_grad_() if x.is_floating_point() else x.to(device) for x in inputs
        ]
        result = pick(placed(*given))
        result.backward(data(*result.shape, seed=1).to(dtype).add(1).to(device, kind))
        leaves = [leaf for leaf in (*given, *placed.parameters()) if leaf.requires_grad]
        seen.append([result, *(leaf.grad for leaf in leaves), *placed.buffers()])
    assert seen[0][0].dtype == dtype
    errors = [error_of(got, exact.detach().double()) for got, exact in zip(*seen, strict=True)]
    assert max(errors) < within, (module, dtype, errors)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def half_precision_sums_in_float32():
    for dtype in HALVES:
        within = 2 * torch.finfo(dtype).eps
        assert_like_float64(nn.Embedding(2, 8), torch.arange(8192) % 2, dtype=dtype, within=within)
        for layer in (nn.LayerNorm(8), nn.BatchNorm1d(8), nn.GroupNorm(1, 8), nn.Softmax(0), nn.Linear(8, 8)):
            assert_like_float64(layer, data(4096, 8), dtype=dtype, within=2 * within)
        warp = Calling(lambda image, grid: F.grid_sample(image, grid, align_corners=False))
        assert_like_float64(warp, data(1, 1, 300, 300), data(1, 9, 9, 2).tanh(), dtype=dtype, within=within)


def half_precision_keeps_its_limits_and_bits():
    for dtype in HALVES:
        tenth = torch.tensor([0.1, torch.inf], dtype=dtype).cuda()
        assert (tenth == 0.1).tolist() == [True, False]
        assert tenth.nan_to_num()[1].item() == torch.finfo(dtype).max
        bits = torch.arange(-(2**15), 2**15).short()  # quantised weights are kept in such tensors, NaNs and all
        packed = bits.view(dtype).cuda()
        for moved in (torch.cat(packed.chunk(2)), packed[torch.arange(2**16)], packed.flip(0).flip(0)):
            assert torch.equal(moved.cpu().view(torch.int16), bits)
    with pytest.raises(RuntimeError, match="overflow"):
        torch.ones(2).half().cuda().masked_fill(torch.tensor([True, False]).cuda(), -1e9)


def random_numbers_are_the_cards_own():
    torch.manual_seed(0)
    hosts_state = torch.get_rng_state()
    for dtype in HALVES:
        assert 0.99 < torch.rand(200_000, device="cuda", dtype=dtype).max().item() < 1
        assert torch.randn(500_000, device="cuda", dtype=dtype).abs().max().item() > 4
    x = torch.ones(10_000, device="cuda", requires_grad=True)
    first, second = F.dropout(x, 0.2), F.dropout(x, 0.2)
    first.sum().backward()
    assert (first.unique().tolist(), torch.equal(first, x.grad), torch.equal(first, second)) == ([0, 1.25], True, False)
    assert abs(first.mean().item() - 1) < 0.03
    slopes = F.rrelu(negative := (-x).detach().requires_grad_(), training=True)  # it writes its noise in secret
    slopes.sum().backward()
    assert torch.equal(negative.grad, -slopes)
    assert torch.equal(hosts_state, torch.get_rng_state())


def layers_that_torch_computes_otherwise_on_a_card():
    torch.backends.cudnn.enabled = True
    for kind in (nn.LSTM, nn.GRU, nn.RNN):
        for bias in (True, False):
            layer = kind(4, 3, num_layers=2, bias=bias, bidirectional=True)
            assert_like_float64(layer, data(5, 2, 4), pick=lambda result: result[0])
    assert_like_float64(nn.LSTMCell(4, 3), data(2, 4), pick=lambda result: result[1])
    assert_like_float64(nn.BatchNorm2d(3), data(2, 3, 4, 4))
    assert_like_float64(nn.Conv2d(4, 4, 3, groups=4), data(2, 4, 5, 5))
    assert_like_float64(nn.ConvTranspose1d(4, 2, 3, stride=2), data(2, 4, 5))
    warp = Calling(lambda image, grid: F.grid_sample(image, grid, align_corners=True))
    assert_like_float64(warp, data(1, 2, 5, 5), data(1, 3, 3, 2))
    labels = torch.tensor([1, 2, 2, 1], dtype=torch.int32)  # as cuDNN wants them
    assert_like_float64(Calling(lambda x: F.ctc_loss(x.log_softmax(2), labels, [6, 6], [2, 2])[None]), data(6, 2, 3))
    assert torch.histc(torch.tensor([0, 1, 1], device="cuda"), 2, 0, 1).tolist() == [1, 2]
    assert torch.backends.cudnn.enabled


def attention():
    query, key, value = (data(2, 2, 9, 8, seed=seed) for seed in range(3))
    sdpa, allowed = F.scaled_dot_product_attention, data(9, 9) + 9 * torch.eye(9) > 0
    for dtype in (torch.float32, *HALVES):
        options = {"dtype": dtype, "within": max(1e-4, 2 * torch.finfo(dtype).eps)}
        assert_like_float64(Calling(lambda *qkv: sdpa(*qkv, is_causal=True)), query, key, value, **options)
        assert_like_float64(Calling(sdpa), query, key, value, allowed, **options)
        assert_like_float64(Calling(sdpa), query[0], key[0], value[0, ..., :4], data(9, 9), **options)
    with torch.backends.cuda.sdp_kernel(enable_flash=True, enable_math=False, enable_mem_efficient=False):
        got = sdpa(*(tensor.half().cuda() for tensor in (query, key, value)))
        if torch.cuda.get_device_capability() >= (8, 0):  # an older card falls back for any forced backend
            with torch.backends.cuda.sdp_kernel(True, False, False), pytest.raises(RuntimeError, match="No available"):
                sdpa(query.cuda(), key.cuda(), value.cuda())
    assert error_of(got, sdpa(query, key, value).double()) < 2e-3
    long = data(1, 1, 2048, 8).cuda().requires_grad_()
    for chance in (0, 0.5):
        held = torch.cuda.memory_allocated()
        result = sdpa(long, long, long, dropout_p=chance)
        assert torch.cuda.memory_allocated() - held < 2048 * 2048
        del result


def writes_change_nothing_beside_them():
    """Views of one storage, near and far apart, broadcast and overlapping, against the same steps on the CPU."""
    choice = random.Random(0)
    host = data(6, 40, 1000)
    card = host.cuda()
    for step in range(150):
        bounds = [sorted(choice.sample(range(size + 1), 2)) for size in host.shape]
        part = tuple(choice.choice([slice(None), slice(low, high), slice(low, high, 2)]) for low, high in bounds)
        order, kind = choice.sample(range(3), 3), step % 5
        for whole in (host, card):
            view = whole[part].permute(order)
            if kind == 0:
                view.fill_(step)
            elif kind == 1:
                view.copy_(torch.arange(view.shape[-1], device=whole.device))
            elif kind == 2:
                view.mul_(view.clamp(-1, 1))
            elif kind == 3:
                torch.neg(view.flip(0), out=view)
            else:
                view.copy_(view.cpu().half() + 1)
        assert torch.equal(card.cpu(), host), (step, part, order)
    for mistake in (
        lambda x: x[1:].add_(x[:-1]),
        lambda x: x[:1].expand(3).copy_(x[:3]),
        lambda x: x[1:].copy_(x[:-1]),
    ):
        for dtype in (torch.float32, torch.float16):
            with pytest.raises(RuntimeError, match="single memory location"):
                mistake(torch.ones(8, device="cuda", dtype=dtype))


def threads_write_columns_of_one_tensor():
    table = torch.zeros(2000, 4, device="cuda")

    def count(column):
        for _ in range(100):
            table[:, column] += 1

    threads = [threading.Thread(target=count, args=(column,)) for column in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert table.unique().tolist() == [100]


def only_what_a_view_needs_crosses_the_bus():
    before = bus_bytes()
    cache = torch.zeros(8, 4096, 64, device="cuda")
    cache[:, 7] += 1
    assert bus_bytes() - before < cache.nbytes / 20
    assert cache.sum().item() == 8 * 64


def a_card_rejects_these():
    card, half = data(4, 4).cuda(), data(4, 4).half().cuda()
    mistakes = {
        "same device": [
            lambda: card + card.cpu(),
            lambda: card.index_select(0, torch.tensor([0])),
            lambda: torch.zeros(()).add_(card[0, 0]),
            lambda: F.conv1d(card[None], card[None].cpu()),
        ],
        "generator": [lambda: card.normal_(generator=torch.Generator())],
        "type": [
            lambda: half @ card,
            lambda: F.layer_norm(half, [4], card[0]),
            lambda: F.conv1d(half[None], card[None]),
        ],
        "not implemented|Low precision": [lambda: card.long() @ card.long(), lambda: torch.linalg.inv(half)],
        "powers of two": [lambda: torch.fft.rfft(half[:, :3])],
    }
    for words, attempts in mistakes.items():
        for attempt in attempts:
            with pytest.raises(RuntimeError, match=words):
                attempt()


def subclasses_that_lie_about_themselves():
    """As quantised weights do, whose shape is that of what they stand for."""

    class Packed(torch.Tensor):
        shape = (2, 2)

        def to(self, *args, **kwargs):
            raise AssertionError("a kernel calls no method of a subclass")

        cpu = copy_ = stride = to

    packed, out = torch.arange(6.0).cuda().as_subclass(Packed), torch.empty(0).cuda().as_subclass(Packed)
    assert (packed.mul_(2) is packed, torch.neg(packed, out=out) is out) == (True, True)
    assert out.as_subclass(torch.Tensor).tolist() == [0, -2, -4, -6, -8, -10]


def sparse_gradients_train():
    weights = []
    for device in ("cpu", "cuda"):
        for kind in (torch.optim.SGD, torch.optim.SparseAdam):
            table = nn.Embedding.from_pretrained(data(5, 3).to(device), freeze=False, sparse=True)
            optimizer = kind(table.parameters(), 0.1)
            for _ in range(2):
                table(torch.tensor([1, 3, 1], device=device)).square().sum().backward()
                optimizer.step()
            weights.append(table.weight.detach().cpu())
    assert_close(weights[2:], weights[:2])


def an_extensions_operator_is_served():
    """Its schema hides a write, as one that is inferred from C++ does."""
    from gpuguard._borrowing.loan import Loan

    class Terms:
        def permit(self):
            pass

        def refusal(self, why):
            return LookupError(why)

    library = torch.library.Library("extension", "DEF")
    library.define("tally(Tensor counts, Tensor values, float weight=1.0) -> Tensor")
    library.impl("tally", lambda counts, values, weight=1.0: counts.add_(values * weight).sum(), "CPU")
    library.define("cuda_only(Tensor values) -> Tensor")
    loan = Loan(Terms())
    loan.serve("extension::tally")
    loan.serve("extension::cuda_only")
    counts = torch.zeros(2, 2, device="cuda", dtype=torch.float16)
    total = torch.ops.extension.tally(counts[:, 0], torch.ones(2).half().cuda(), 2.0)
    assert (total.item(), total.dtype, total.is_cuda, counts.tolist()) == (4, torch.float16, True, [[2, 0], [2, 0]])
    with pytest.raises(LookupError, match="extension::cuda_only has no CPU kernel"):
        torch.ops.extension.cuda_only(counts)
    loan.end()
    with pytest.raises(NotImplementedError):
        torch.ops.extension.tally(counts, counts)


def products_and_convolutions_stay_on_the_card():
    """On a card that cuBLAS and cuDNN know."""
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
        options = {"dtype": dtype, "within": max(1e-5, 2 * torch.finfo(dtype).eps)}
        assert_like_float64(nn.Linear(300, 70), data(2, 200, 300), **options)
        blend = Calling(lambda x, a, b: torch.baddbmm(x, a, b.mT, beta=0.5, alpha=2))
        assert_like_float64(blend, data(5, 1), data(2, 5, 3), data(2, 4, 3), **options)
        assert_like_float64(nn.Conv2d(4, 6, 3, stride=2), data(2, 4, 9, 9), **options)
        assert_like_float64(nn.ConvTranspose2d(4, 6, 3), data(2, 4, 5, 5), **options)
    weight, kernel, row = data(512, 512).cuda(), data(256, 256, 2, 2).cuda(), data(1, 512).cuda()
    before = bus_bytes()
    F.linear(row, weight, row[0]), torch.mm(row, weight, out=torch.empty_like(row))
    F.conv2d(weight[:2].view(1, 256, 2, 2), kernel, row[0, :256])
    assert bus_bytes() - before < weight.nbytes / 50
    assert torch.addmm(row * torch.nan, row, weight, beta=0).isfinite().all()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        row @ row
