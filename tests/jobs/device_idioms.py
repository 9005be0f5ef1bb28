"""Ordinary scripts. Each returns what it saw, which must be the same on a working card and on borrowed kernels."""

import copy
import io
import pickle
import queue
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn, zeros
from torch.cuda import is_available, synchronize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

ON_ANY_CARD, ONLY_BORROWED = {}, {}


def idiom(function):
    ON_ANY_CARD[function.__name__] = function


def only_borrowed(function):
    """For what the simulator cannot compute, or a card does otherwise. These assert for themselves."""
    ONLY_BORROWED[function.__name__] = function


def run(is_borrowed, *names):
    """The guard comes last, after torch's names have been bound."""
    import gpuguard  # noqa: F401

    warnings.simplefilter("ignore")
    seen = {}
    for name, script in (ON_ANY_CARD | (ONLY_BORROWED if is_borrowed else {})).items():
        try:
            if name in names or not names:
                seen[name] = _plain(script())
        except (Exception, pytest.fail.Exception):
            seen[name] = {"failed": traceback.format_exc()}
    return seen


def _plain(value):
    if isinstance(value, torch.Tensor):
        dense = value if value.layout == torch.strided else value.to_dense()
        return [str(value.device), str(value.dtype), dense.detach().flatten()[:24].tolist()]
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value if isinstance(value, (int, float, str, type(None))) else str(value)


def _raised(function):
    try:
        function()
    except Exception as error:
        return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")
    return None


def _model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 2))


def _data(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


@idiom
def dlpack_keeps_the_place_and_the_memory():
    original = torch.ones(2).cuda()
    shared = torch.from_dlpack(original)
    snapshot = shared.cpu()
    shared.cuda().add_(1)
    return original, shared, snapshot, torch.from_dlpack(torch.ones(2))


@idiom
def threads_reach_for_the_card_at_once():
    start = threading.Barrier(8)

    def work(number):
        start.wait()
        return torch.full((2,), number, device="cuda") * 2 + torch.ones(2).cuda()

    with ThreadPoolExecutor(8) as pool:
        return [*pool.map(work, range(8)), torch.ones(1, device="cuda") + 1]


@idiom
def every_spelling_of_the_device():
    x, seen = torch.arange(3.0), []
    for device in ("cuda", "cuda:0", torch.device("cuda"), torch.device("cuda", 0), 0, torch.device(0)):
        seen += [x.to(device), x.to(device=device), x.cuda(device), torch.tensor([0.0, 1, 2], device=device)]
        seen += [x.to(device, torch.float64, True), x.new_tensor([0, 1, 2], device=device), x.cuda(device=device)]
        seen += [torch.arange(3.0, device=device), torch.zeros_like(x, device=device) + x.cuda(non_blocking=True)]
        seen += [nn.Linear(3, 1, device=device).to(device).cuda(device)(x.cuda()).device]
    card = x.cuda()
    seen += [zeros(2, device="cuda") + 1, torch.fft.fftfreq(2, device="cuda"), torch.tril_indices(2, 2, device="cuda")]
    seen += [x.to(card.get_device()), nn.Linear(1, 1).to(card).weight.device]
    seen += [nn.Linear(3, 1, device="meta").to_empty(device="cuda").weight.data.fill_(1), card.to("meta").device]
    seen += [torch.ops.aten.ones.default([2], device=card.device), torch.ops.aten.add.Tensor(card, card)]
    return [*seen, repr(card), f"{card}", f"{card[1]:.1f}", repr(nn.Parameter(card)), card.is_cpu, card.new(2).device]


@idiom
def legacy_types():
    x = torch.arange(3)
    seen = [torch.cuda.FloatTensor([0, 1, 2]), x.type(torch.cuda.FloatTensor), x.type("torch.cuda.FloatTensor")]
    seen += [isinstance(each, torch.cuda.LongTensor) for each in (x, x.cuda(), x.cuda().int())]
    seen += [x.cuda().type(), x.cuda().type(torch.FloatTensor), torch.cuda.LongTensor(2, 3).zero_()]
    torch.set_default_tensor_type(torch.cuda.DoubleTensor)
    try:
        seen.append(torch.ones(1) + 1)
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    return [*seen, torch.ones(1)]


@idiom
def default_device():
    torch.set_default_device("cuda")
    try:
        seen = [torch.ones(2) + torch.ones(2).cuda(), torch.tensor([1]), torch.ones(1, device="cpu")]
        with torch.device("cpu"):
            seen.append(torch.ones(1))
    finally:
        torch.set_default_device(None)
    with torch.device("cuda:0"):
        seen += [nn.Linear(2, 1)(torch.ones(2)).device, torch.as_tensor(numpy.ones(2))]
    with torch.device("meta"):
        seen.append(torch.ones(1).device)
    return [*seen, torch.ones(1), torch.ones(1).cuda() * 2]


@idiom
def numpy_round_trips():
    array = numpy.ones(3, dtype="float32")
    for upload in (torch.as_tensor, torch.asarray, torch.tensor):
        upload(array, device="cuda").zero_()
    card = torch.from_numpy(array).cuda()
    card.cpu().numpy()[:] = card.numpy(force=True)[:] = 5
    return [array.tolist(), card, _raised(card.numpy), _raised(lambda: numpy.asarray(card))]


@idiom
def ema_and_best_checkpoint():
    model = _model().cuda()
    ema = torch.optim.swa_utils.AveragedModel(model)
    copied, best = copy.deepcopy(model), {name: value.cpu() for name, value in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(2):
        model(_data(5, 4).to(model[0].weight.device)).square().sum().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        ema.update_parameters(model)
    model.cpu()
    return [norm, best, copied.state_dict(), ema.state_dict(), model.state_dict(), model[0].weight.grad]


@idiom
def optimizers():
    seen = []
    for options in ({}, {"foreach": True}, {"foreach": False}, {"amsgrad": True, "capturable": True}):
        model = _model().cuda()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, **options)
        for _ in range(2):
            optimizer.zero_grad()
            model(_data(5, 4).cuda()).square().sum().backward()
            optimizer.step()
        seen += [model[0].weight, optimizer.state[model[0].weight]]
    return seen


def _train_scaled(optimizer_of, steps=3):
    model = _model().cuda()
    optimizer, scaler = optimizer_of(model.parameters()), torch.cuda.amp.GradScaler(2.0**17, growth_interval=2)
    scales = []
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = F.mse_loss(model(_data(5, 4).cuda()), torch.ones(5, 2, device="cuda"))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return [scales, loss, model[0].weight]


@only_borrowed
def loss_scaling_and_fused_optimizers():
    for kind in (torch.optim.Adam, torch.optim.AdamW):
        plain, fused = (
            _train_scaled(lambda weights: kind(weights, 0.01, weight_decay=0.1, fused=is_fused), 6)  # noqa: B023
            for is_fused in (False, True)
        )
        assert plain[0] == fused[0]
        assert plain[0][0] == 2.0**16  # float16 overflowed
        assert not torch.equal(plain[2].cpu(), _model()[0].weight)
        assert_close(plain[1:], fused[1:], atol=1e-3, rtol=1e-2)


@idiom
def loss_scaling():
    return hasattr(torch.amp, "GradScaler") and _train_scaled(lambda weights: torch.optim.SGD(weights, 0.1), 5)


@idiom
def autocast():
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            return x * x

    half, full, host = torch.full((2, 2), 300.0, device="cuda").half(), torch.ones(2, 2).cuda(), torch.ones(2, 2)
    with torch.autocast("cuda"):
        seen = [half @ full, host @ host, half.pow(2), (half * 200).sum(), Square.apply(half), half.norm(dim=0)]
        seen += [full.double() @ full.double(), half.sum(dtype=torch.float16), torch.is_autocast_enabled()]
        seen += [_raised(lambda: F.binary_cross_entropy(full, full)), F.binary_cross_entropy_with_logits(half, full)]
        with torch.autocast("cuda", enabled=False):
            seen += [_raised(lambda: half @ full), full @ full]
    with torch.autocast("cpu"):
        return [*seen, full @ full, host @ host]


@idiom
def models_in_half_precision():
    seen = []
    for dtype in (torch.float16, torch.bfloat16):
        torch.manual_seed(0)
        convolutional = nn.Sequential(
            nn.BatchNorm2d(2, affine=False), nn.Conv2d(2, 4, 3), nn.SiLU(), nn.GroupNorm(2, 4)
        )
        layers = {
            convolutional: _data(2, 2, 5, 5),
            nn.TransformerEncoderLayer(16, 2, 16, dropout=0, batch_first=True): _data(2, 3, 16),
        }
        for layer, x in layers.items():
            with torch.autocast("cuda", dtype=dtype):
                seen.append(copy.deepcopy(layer).cuda()(x.cuda()))
            y = layer.to("cuda", dtype)(x.to("cuda", dtype))
            seen += [y, *layer.buffers()]
    return seen


@only_borrowed
def gradients_in_half_precision():
    for dtype in (torch.float16, torch.bfloat16):
        model, reference = _model().to("cuda", dtype), _model()
        model(_data(5, 4).to("cuda", dtype)).sum().backward()
        reference(_data(5, 4)).sum().backward()
        assert_close(model[0].weight.grad, reference[0].weight.grad.to("cuda", dtype), atol=0.1, rtol=0.05)


@only_borrowed
def recurrent_layers():
    torch.manual_seed(0)
    layer, x = nn.LSTM(4, 3, batch_first=True), _data(2, 5, 4)
    expected = layer(x)[0]
    packed = nn.utils.rnn.pack_padded_sequence(x.cuda(), torch.tensor([5, 2]), batch_first=True)
    padded, lengths = nn.utils.rnn.pad_packed_sequence(layer.cuda()(packed)[0], batch_first=True)
    assert (padded.is_cuda, lengths.is_cuda) == (True, False)
    assert_close(padded[0].cpu(), expected[0])
    with torch.autocast("cuda"):
        assert_close(layer(x.cuda())[0].cpu(), expected.half(), atol=2e-3, rtol=0)


@only_borrowed
def a_padded_encoder_keeps_its_fast_path():
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).cuda().eval()
    padding = torch.tensor([[False, False, False], [False, True, True]], device="cuda")
    with torch.no_grad():
        y = encoder(_data(2, 3, 8).cuda(), src_key_padding_mask=padding)
    assert y.is_cuda
    assert not y[padding].any()


@only_borrowed
def sparse_and_lazy_tensors():
    assert nn.LazyLinear(2).cuda()(torch.ones(3).cuda()).is_cuda
    for sparse in (torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()):
        assert (sparse.cuda().is_cuda, sparse.is_cuda, sparse.cuda().cpu().is_cuda) == (True, False, False)
        assert_close(sparse.cuda() @ torch.ones(2, 2, device="cuda"), torch.ones(2, 2, device="cuda"))
    embedding = nn.Embedding(3, 2, sparse=True).cuda()
    embedding(torch.tensor([1], device="cuda")).sum().backward()
    assert embedding.weight.grad.is_cuda


@idiom
def checkpointing_repeats_dropout():
    seen = []
    for use_reentrant in (False, True):
        gradients = []
        for wrap in (lambda f, x, **_: f(x), checkpoint):
            model = nn.Sequential(nn.Dropout(0.5), _model()).cuda()
            x = _data(5, 4).cuda().requires_grad_()
            with torch.autocast("cuda"):
                y = wrap(lambda x: model(x + torch.ones(4, device=x.device)), x, use_reentrant=use_reentrant)  # noqa: B023
            y.float().square().sum().backward()
            gradients.append(x.grad)
        seen += [torch.equal(*gradients), x.grad.device]
    return seen


@idiom
def hooks_and_transforms():
    model, seen = _model().cuda(), []
    model[0].register_full_backward_hook(lambda _, inputs, outputs: seen.extend([*inputs, *outputs]))
    x = _data(2, 4).requires_grad_()
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        y = model(x.cuda()).sum()
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    slope.square().sum().backward()
    card = _data(3).cuda()
    return [seen, slope, x.grad, torch.func.grad(lambda z: (z * torch.ones(3, device=z.device)).sin().sum())(card)]


@idiom
def generators_and_seeds():
    def draw(**options):
        return torch.randn(3, device="cuda", **options).tolist()

    generator = torch.Generator(device="cuda").manual_seed(1)
    seen = [isinstance(generator, torch.Generator), generator.device.type, generator.initial_seed()]
    seen += [draw(generator=generator) == draw(generator=torch.Generator("cuda:0").manual_seed(1))]
    state, second = generator.get_state(), draw(generator=generator)
    seen += [len(state), draw(generator=generator) == second, draw(generator=generator.set_state(state)) == second]
    torch.manual_seed(7)
    state, first, on_host = torch.cuda.get_rng_state(), draw(), torch.randn(3)
    seen += [on_host, on_host.tolist() == first, torch.cuda.initial_seed(), state]
    torch.cuda.set_rng_state_all([state])
    seen += [draw() == first, draw() == first, draw(generator=torch.Generator("cuda").manual_seed(7)) == first]
    with torch.random.fork_rng():
        inside = draw()
    layer = nn.Linear(2, 2, device="cuda")
    F.gumbel_softmax(layer.weight), torch.multinomial(layer.bias.abs(), 1), torch.randperm(4, device="cuda")
    return [*seen, inside == first, torch.randn(3), _raised(lambda: generator.set_state(state[:5]))]


@idiom
def resuming_from_a_checkpoint():
    def start():
        model = nn.Sequential(nn.Dropout(0.3), _model()).cuda()
        return model, torch.optim.Adam(model.parameters(), 0.01)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.randn(5, 4).cuda() + torch.randn(5, 4, device="cuda")).square().sum().backward()
        optimizer.step()
        return model[1][0].weight

    model, optimizer = start()
    step(model, optimizer)
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict(), torch.get_rng_state(), torch.cuda.get_rng_state()], file)
    expected = step(model, optimizer)
    model, optimizer = start()
    weights, moments, host, card = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    model.load_state_dict(weights), optimizer.load_state_dict(moments)
    torch.set_rng_state(host), torch.cuda.set_rng_state(card)
    places = {name: value.device for name, value in optimizer.state[model[1][0].weight].items()}
    return [
        torch.equal(step(model, optimizer), expected),
        places,
        weights["1.0.bias"].device,
        b"cuda:0" in file.getvalue(),
    ]


@idiom
def ways_of_loading():
    weight, seen = torch.arange(4.0, device="cuda"), []
    places = (None, "cpu", "cuda", {"cuda:0": "cpu"}, lambda storage, _: storage, lambda storage, _: storage.cuda(0))
    for is_zip in (True, False):
        file = io.BytesIO()
        torch.save([weight, weight[2:], torch.ones(1)], file, _use_new_zipfile_serialization=is_zip)
        for place in places:
            loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place, weights_only=False)
            seen += [loaded[0].add_(1), *loaded[1:]]
    torch.save(weight, "weight.pt")
    return [*seen, torch.load("weight.pt", mmap=True), pickle.loads(pickle.dumps(_model().cuda()))[0].bias]


@idiom
def data_loaders():
    seen = [torch.ones(2, pin_memory=True).is_pinned(), torch.ones(2).is_pinned()]
    data = torch.arange(4.0)
    for workers in (0, 1):
        for batch in torch.utils.data.DataLoader(data, batch_size=2, pin_memory=True, num_workers=workers):
            seen += [batch.is_pinned(), batch.cuda(non_blocking=True).mul_(2), batch]
    return [*seen, data]


@idiom
def a_prefetching_thread():
    batches = queue.Queue()
    threading.Thread(target=lambda: batches.put(torch.ones(2).cuda() * 2)).start()
    batch = batches.get()
    return [batch, batch.cuda() is batch]


@idiom
def streams_and_events():
    torch.cuda.set_device(0)
    start, end, side = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), torch.cuda.Stream()
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.cuda.device(0):
        x, seen = torch.ones(2, device="cuda"), [torch.cuda.current_stream() == side]
    with torch.cuda.device(x.device), torch.cuda.device_of(x):
        x.record_stream(side)
    end.record()
    synchronize(x.device)
    seen += [torch.cuda.current_stream() == torch.cuda.default_stream(), start.elapsed_time(end) >= 0, side.device]
    return [*seen, isinstance(side, torch.cuda.Stream), isinstance(end, torch.cuda.Event), x]


@idiom
def queries():
    cuda = torch.cuda
    cuda.empty_cache(), cuda.reset_peak_memory_stats(), cuda.memory_summary(), cuda.get_device_name(0)
    assert cuda._is_compiled() == bool(torch.version.cuda) == bool(cuda.get_arch_list())  # Dynamo's import goes by it
    free, total = cuda.mem_get_info()
    seen = [is_available(), cuda.device_count(), cuda.current_device(), cuda.is_initialized(), cuda.is_bf16_supported()]
    seen += [0 < free <= total == cuda.get_device_properties(0).total_memory]
    seen += [cuda.max_memory_reserved(0) >= cuda.memory_allocated() >= cuda.memory_stats()["num_ooms"]]
    seen += [len(cuda.get_device_capability()), nn.DataParallel(_model())(_data(2, 4))]
    if accelerator := getattr(torch, "accelerator", None):
        accelerator.synchronize()
        assert (accelerator.is_available(), accelerator.device_count()) == (True, 1)
        assert accelerator.current_accelerator().type == "cuda"
    return seen


@idiom
def user_errors_still_raise():
    x = torch.ones(2, device="cuda")
    attempts = [
        lambda: x + torch.ones(3, device="cuda"),
        lambda: x.to("cuda:first"),
        lambda: torch.ones("two", device="cuda"),
        lambda: x.to("cuda:5"),
        lambda: torch.ones(1, device="cuda:5"),
        lambda: torch.cuda.set_device(5),
        lambda: x.cuda("cpu"),
        lambda: x.half() @ x,
        lambda: x + "one",
        lambda: x.pin_memory(),
        lambda: x[5],
    ]
    return [*map(_raised, attempts), x == None]  # noqa: E711


@only_borrowed
def what_cannot_be_served_is_refused():
    x = torch.ones(1, 1, 8, 8, device="cuda")
    with pytest.raises(RuntimeError, match="has no CPU kernel to borrow") as caught:
        torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, False)
    assert caught.value.diagnosis.code == "torch-lacks-gpu-arch"


def _with_factories(x):
    return x + torch.ones_like(x) + x.new_zeros(2)


class _Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.zeros_like:
            return f"known on {args[0].device}"
        return super().__torch_function__(func, types, args, kwargs)


class _Wrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return cls(func(*(getattr(each, "inner", each) for each in args), **kwargs or {}))


@idiom
def subclasses_scripts_and_other_modes():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {}) * 2 if func is torch.ones else func(*args, **kwargs or {})

    host = torch.ones(2)
    x, tagged = host.cuda(), host.as_subclass(_Tagged).cuda().add_(1)
    seen = [host, type(tagged * 2).__name__, tagged * 2, torch.zeros_like(tagged), tagged.cpu()]
    seen += [(_Wrapper(x) + 1).device, _Wrapper(host).device, torch.fx.symbolic_trace(_with_factories)(x)]
    if script := getattr(torch.jit, "script", None):
        seen += [script(_with_factories)(x)]
        file = io.BytesIO()
        torch.jit.save(torch.jit.trace(_model(), _data(1, 4)), file)
        loaded = torch.jit.load(io.BytesIO(file.getvalue()), map_location="cuda")
        seen += [next(loaded.parameters()).device, loaded(_data(1, 4).cuda())]
    with Doubling():
        return [*seen, torch.ones(1, device="cuda")]


@idiom
def compiled_step():
    def step(x):
        with torch.autocast("cuda"):
            y = model(x.cuda().mul_(2) + torch.ones(4, device="cuda")).to("cuda:0")
        return y, y.sum() * (3 if torch.cuda.is_available() else 2)

    model, x = _model().cuda(), _data(3, 4)
    y, loss = torch.compile(step, backend="eager", fullgraph=True)(x)
    loss.backward()
    return [x, y, loss, model[0].weight.grad]


@only_borrowed
def what_is_built_on_dynamo():
    model, x = _model().cuda(), _data(3, 4).cuda()
    assert_close(torch.compile(model)(x), model(x))
    if torch.__version__ < "2.5":
        return
    from torch.nn.attention.flex_attention import flex_attention

    for strict in (True, False):
        assert_close(torch.export.export(model, (x,), strict=strict).module()(x), model(x))
    torch.cond(x.sum() < 99, model, lambda x: -model(x), (x,)).sum().backward()
    assert model[0].weight.grad.is_cuda
    q = _data(1, 2, 16, 16).cuda()
    assert_close(torch.compile(flex_attention)(q, q, q), F.scaled_dot_product_attention(q, q, q))
