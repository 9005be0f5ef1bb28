"""The ways in which scripts name the GPU. Each function asserts what a working card would give."""

import copy
import io
import pickle
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn, zeros
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

IDIOMS = {}


def idiom(function):
    IDIOMS[function.__name__] = function


def run(*names):
    """Return the failures, by idiom. The guard comes last, after torch's names have been bound."""
    import gpuguard  # noqa: F401

    failures = {}
    for name in names or IDIOMS:
        try:
            IDIOMS[name]()
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


def _model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


@idiom
def threads_reach_for_the_card_at_once():
    start = threading.Barrier(8)

    def work(number):
        start.wait()
        return (torch.full((2,), number, device="cuda") + torch.ones(2).cuda()).sum().item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [2 * (number + 1) for number in range(8)]


@idiom
def every_spelling_of_the_device():
    x = torch.arange(3.0)
    for device in ("cuda", "cuda:0", torch.device("cuda"), torch.device("cuda", 0), 0):
        moved = [x.to(device), x.to(device=device), x.cuda(device), torch.tensor([0.0, 1, 2], device=device)]
        moved += [x.to(device, torch.float64, True).float(), x.new_tensor([0, 1, 2], device=device)]
        moved += [torch.arange(3.0, device=device), torch.zeros_like(x, device=device) + x.cuda(non_blocking=True)]
        for tensor in moved:
            assert_close(tensor * 2, x * 2)
        assert nn.Linear(3, 1, device=device).to(device).cuda(device)(x.cuda()).shape == (1,)
    assert_close(x.cuda(x.cuda().device), x)
    assert zeros(2, device="cuda").add(1).tolist() == [1, 1]
    assert torch.fft.fftfreq(2, device="cuda").tolist() == [0, -0.5]
    assert torch.eye(2).to_sparse().cuda().to_dense().trace() == 2
    assert nn.LazyLinear(2).cuda()(x.cuda()).shape == (2,)
    assert nn.Linear(3, 1, device="meta").to_empty(device="cuda").weight.data.fill_(1).sum() == 3


@idiom
def the_index_of_another_tensor():
    index = torch.ones(2).cuda().get_device()
    for tensor in (torch.ones(2).to(index), torch.ones(2).cuda(index), torch.ones(2, device=f"cuda:{index}")):
        assert tensor.tolist() == [1, 1]


@idiom
def legacy_types():
    x = torch.arange(3)
    typed = [torch.cuda.FloatTensor([0, 1, 2]), x.type(torch.cuda.FloatTensor), x.type("torch.cuda.FloatTensor")]
    for tensor in typed:
        assert_close(tensor + 1, x + 1.0)
    torch.set_default_tensor_type(torch.cuda.DoubleTensor)
    try:
        assert (torch.ones(1) + 1).dtype == torch.float64
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)


@idiom
def transfers_copy():
    data, array = torch.ones(3), numpy.ones(3)
    for upload in (torch.Tensor.cuda, lambda t: t.to("cuda"), lambda t: torch.as_tensor(t, device="cuda")):
        upload(data).div_(255)
    data.pin_memory().zero_()
    torch.as_tensor(array, device="cuda").zero_()
    assert data.tolist() == array.tolist() == [1, 1, 1]
    state = torch.zeros(1, device="cuda") + 1
    snapshots = [state.cpu(), state.to("cpu")]
    state += 1
    assert [snapshot.item() for snapshot in snapshots] == [1, 1]


@idiom
def what_is_in_place_is_not_copied():
    weight = torch.zeros(2, device="cuda", requires_grad=True)
    assert weight.cuda() is weight.to("cuda:0") is weight.to(weight.device) is weight
    cache = torch.zeros(2).cuda()
    cache[:1].cuda().add_(1)
    assert cache.tolist() == [1, 0]
    assert torch.zeros(1, requires_grad=True).cpu().is_leaf


@idiom
def gradients_cross_a_transfer():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    x.cuda().square().cpu().sum().backward()
    assert x.grad.tolist() == [2, 4]


@idiom
def default_device():
    torch.set_default_device("cuda")
    try:
        assert (torch.ones(2) + torch.ones(2, device="cuda") + torch.ones(2).cuda()).tolist() == [3, 3]
    finally:
        torch.set_default_device(None)
    with torch.device("cuda:0"):
        assert nn.Linear(2, 1)(torch.ones(2)).shape == (1,)
    with torch.device("meta"):
        assert torch.ones(1).is_meta


@idiom
def training_under_autocast_matches_float32():
    model, reference, batch = _model().cuda(), _model(), torch.randn(5, 4).half()
    if torch.__version__ < "2.2":  # its autocast turns itself off, so mixed types do not meet
        batch = batch.float()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.cuda.amp.GradScaler()
    with torch.autocast("cuda", dtype=torch.bfloat16), torch.cuda.amp.autocast():
        loss = checkpoint(model, batch.cuda(), use_reentrant=False).exp().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    reference(batch.float()).exp().sum().backward()
    torch.optim.AdamW(reference.parameters()).step()
    assert_close(list(model.parameters()), list(reference.parameters()))
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert scaler.is_enabled() == hasattr(torch.amp, "GradScaler")


@idiom
def autocast_can_be_turned_off():
    half, full = torch.ones(2, 2, device="cuda").half(), torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda"), torch.autocast("cuda", enabled=False), pytest.raises(RuntimeError, match=r"type|Half"):
        half @ full


@idiom
def generators_and_seeds():
    def draw(**options):
        return torch.randn(3, device="cuda", **options).tolist()

    generator = torch.Generator(device="cuda").manual_seed(1)
    assert isinstance(generator, torch.Generator)
    assert draw(generator=generator) == draw(generator=torch.Generator("cuda:0").manual_seed(1))
    torch.cuda.manual_seed_all(7)
    state, first = torch.cuda.get_rng_state(), draw()
    torch.cuda.set_rng_state(state)
    assert draw() == first != draw()
    torch.cuda.set_rng_state_all([torch.zeros(16, dtype=torch.uint8)])  # as a card's checkpoint holds it
    torch.cuda.manual_seed(7)
    assert (draw(), torch.cuda.initial_seed()) == (first, 7)


@idiom
def pinned_memory():
    assert torch.ones(2, pin_memory=True).cuda(non_blocking=True).sum() == 2
    loader = torch.utils.data.DataLoader(torch.arange(4.0), batch_size=2, pin_memory=True)
    assert [batch.cuda().sum().item() for batch in loader] == [1, 5]


@idiom
def checkpoints():
    weight, saved = torch.arange(4.0), io.BytesIO()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save({"weight": weight, "tied": weight[2:]}, saved)
    assert b"cuda:0" in saved.getvalue()
    for place in (None, "cuda", torch.device("cuda:0"), {"cuda:0": "cuda"}):
        loaded = torch.load(io.BytesIO(saved.getvalue()), map_location=place, weights_only=True)
        assert (loaded["weight"].add_(1).tolist(), loaded["tied"].tolist()) == ([1, 2, 3, 4], [3, 4])
    loaded = torch.load(io.BytesIO(saved.getvalue()), lambda storage, _: storage.cuda(0), weights_only=True)
    assert_close(loaded["weight"] * 2, weight * 2)


@idiom
def streams_and_events():
    torch.cuda.set_device(0)
    start, end, side = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), torch.cuda.Stream()
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.cuda.device(0):
        x = torch.ones(2, device="cuda")
        time.sleep(0.01)
    with torch.cuda.device(x.device), torch.cuda.device_of(x):
        x.record_stream(side)
    end.record()
    torch.cuda.synchronize(x.device)
    assert start.elapsed_time(end) >= 9


@idiom
def queries():
    cuda = torch.cuda
    cuda.empty_cache()
    cuda.reset_peak_memory_stats()
    cuda.nvtx.range_push("step")
    assert (cuda.is_available(), cuda.device_count(), cuda.current_device()) == (False, 0, 0)
    assert cuda.memory_allocated() == cuda.max_memory_reserved(0) == cuda.memory_stats()["num_ooms"] == 0
    free, total = cuda.mem_get_info()
    assert 0 < free <= total == cuda.get_device_properties(0).total_memory
    assert "CPU" in cuda.get_device_name(0)
    assert "CPU" in cuda.memory_summary()
    assert nn.DataParallel(_model().cuda())(torch.ones(2, 4).cuda()).shape == (2, 2)
    if hasattr(torch, "accelerator"):
        torch.accelerator.synchronize()
        assert not torch.accelerator.is_available()


@idiom
def mistakes_still_raise():
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="size of tensor"):
        x + torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="Invalid device string"):
        x.to("cuda:first")
    with pytest.raises(TypeError):
        torch.ones("two", device="cuda")
    with pytest.raises((RuntimeError, AssertionError)):
        x.to("cuda:5")


def _with_factories(x):
    return x + torch.zeros(2) + torch.ones_like(x).to(torch.float64)


class _Counted(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return {torch.zeros_like: "known"}.get(func) or super().__torch_function__(func, types, args, kwargs)


@idiom
def torch_still_knows_its_functions():
    x = torch.ones(2)
    for transform in filter(None, (getattr(torch.jit, "script", None), torch.fx.symbolic_trace)):
        assert transform(_with_factories)(x).tolist() == [2, 2]
    assert torch.zeros_like(x.as_subclass(_Counted)) == "known"
    assert type(x.as_subclass(_Counted).cuda()) is _Counted
    assert pickle.loads(pickle.dumps(torch.zeros)) is copy.deepcopy(torch.zeros) is torch.zeros
    assert torch.vmap(lambda row: row.cuda() * 2)(x).tolist() == [2, 2]


@idiom
def compiled_step():
    def step(x):
        with torch.autocast("cuda"):
            y = model(x.cuda() + torch.ones(4, device="cuda")).to("cuda:0")
        return y.sum() * (3 if torch.cuda.is_available() else 2)

    model, reference, x = _model().cuda(), _model(), torch.randn(3, 4)
    torch.compile(step, backend="aot_eager", fullgraph=True)(x).backward()
    (reference(x + 1).sum() * 2).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
