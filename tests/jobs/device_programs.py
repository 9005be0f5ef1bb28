"""Seeded programs of transfers, views, writes, copies and draws, with all that each step lets a script observe.

The same seeds must give the same observations on a working card and on borrowed kernels.
"""

import copy
import io
import pickle
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F

import gpuguard  # noqa: F401

STEPS, FLOATS = 24, (torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64)
CARDS = ("cuda", "cuda:0", 0, torch.device("cuda"), torch.device("cuda", 0))
HOSTS = ("cpu", torch.device("cpu"))


def _reloaded(x, **options):
    file = io.BytesIO()
    torch.save({"x": x, "view": x.detach()[0]}, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=True, **options)
    loaded["view"].add_(1)
    return loaded["x"]


def _in_place(write):
    def step(x, y, c):
        with torch.no_grad():
            return write(x, y, c)

    return step


def _assign(x, y, c):
    x[0] = y[1].clone()
    return x


def _swap_data(x, y, c):
    weight = torch.nn.Parameter(x.detach())
    weight.data = y.detach().to(x.dtype)
    return weight


def _backward(x, y, c):
    seen = []
    x.register_hook(lambda gradient: seen.append(gradient.device.type))
    x.sum().backward(retain_graph=True)
    assert seen == [x.device.type]
    return x


def _as_module(x, y, c):
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(x.detach())
    return module.to(c["device"]).weight


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.place = x.device
        return x + x

    @staticmethod
    def backward(ctx, gradient):
        assert gradient.device == ctx.place
        return gradient * torch.full((), 2, device=gradient.device)


# x and y are tensors from anywhere, and c holds the other choices. All tensors are 2 by 2.
TRACEABLE = {
    "cuda": lambda x, y, c: x.cuda(),
    "cpu": lambda x, y, c: x.cpu(),
    "to": lambda x, y, c: x.to(c["device"]),
    "to both": lambda x, y, c: x.to(c["device"], c["dtype"]),
    "to by name": lambda x, y, c: x.to(device=c["device"], non_blocking=False),
    "to its device": lambda x, y, c: x.to(y.device),
    "to tensor": lambda x, y, c: x.to(y),
    "type_as": lambda x, y, c: x.type_as(y),
    "cast": lambda x, y, c: x.to(c["dtype"]),
    "add": lambda x, y, c: x + y.to(x.device),
    "scale": lambda x, y, c: 2 * x - 1,
    "ones": lambda x, y, c: torch.ones(2, 2, device=c["device"], dtype=c["dtype"]),
    "like": lambda x, y, c: torch.full_like(x, 3),
    "new": lambda x, y, c: x.new_ones(2, 2),
    "cat": lambda x, y, c: torch.cat([x[:1], y.to(x)[1:]]),
}
OTHERS = {
    "forced copy": lambda x, y, c: x.to(c["device"], copy=True),
    "as_tensor": lambda x, y, c: torch.as_tensor(x, device=c["device"]),
    "as_tensor in place": lambda x, y, c: torch.as_tensor(x),
    "asarray": lambda x, y, c: torch.asarray(x.detach(), device=c["device"]),
    "tensor": lambda x, y, c: torch.tensor(x),
    "from list": lambda x, y, c: torch.tensor(x.tolist(), device=c["device"]),
    "from scalars": lambda x, y, c: torch.tensor([[x[0, 0].detach(), 1], [2, 3]]),
    "new_tensor": lambda x, y, c: x.new_tensor(c["data"]),
    "new_tensor of tensor": lambda x, y, c: x.new_tensor(y),
    "like elsewhere": lambda x, y, c: torch.ones_like(x, device=c["device"]),
    "by a scalar": lambda x, y, c: torch.full((2, 2), x.detach()[0, 0]),
    "times a host scalar": lambda x, y, c: x * torch.tensor(2.0),
    "type name": lambda x, y, c: x.type(y.type()),
    "legacy": lambda x, y, c: torch.cuda.FloatTensor(c["data"]),
    "through numpy": lambda x, y, c: torch.as_tensor(x.detach().cpu().float().numpy(), device=c["device"]),
    "numpy": lambda x, y, c: torch.from_numpy(x.detach().float().numpy()),
    "pin": lambda x, y, c: x.detach().cpu().pin_memory(),
    "transpose": lambda x, y, c: x.T,
    "view_as": lambda x, y, c: x.view_as(y),
    "reshape": lambda x, y, c: x.reshape(4).reshape_as(y),
    "contiguous": lambda x, y, c: x.contiguous(),
    "broadcast": lambda x, y, c: torch.broadcast_tensors(x, y)[0],
    "index": lambda x, y, c: x[torch.tensor([1, 0])],
    "sort": lambda x, y, c: x.sort().values,
    "detach": lambda x, y, c: x.detach(),
    "data": lambda x, y, c: x.data,
    "clone": lambda x, y, c: x.clone(),
    "deepcopy": lambda x, y, c: copy.deepcopy([x.detach()])[0],
    "deepcopy leaf": lambda x, y, c: copy.deepcopy(x),
    "pickle": lambda x, y, c: pickle.loads(pickle.dumps(x.detach())),
    "reload": lambda x, y, c: _reloaded(x.detach()),
    "reload elsewhere": lambda x, y, c: _reloaded(x.detach(), map_location=torch.device(c["device"])),
    "parameter": lambda x, y, c: torch.nn.Parameter(x.detach().clone()),
    "leaf": lambda x, y, c: torch.ones(2, 2, device=c["device"], requires_grad=True),
    "swap data": _swap_data,
    "module": _as_module,
    "function": lambda x, y, c: _Double.apply(x),
    "backward": _backward,
    "grad": lambda x, y, c: x.grad.detach(),
    "autograd.grad": lambda x, y, c: torch.autograd.grad((x.to(y.device) * 3).sum(), x)[0].clone(),
    "add_": _in_place(lambda x, y, c: x.add_(1)),
    "copy_": _in_place(lambda x, y, c: x.copy_(y.clone())),
    "assign": _in_place(_assign),
    "out": _in_place(lambda x, y, c: torch.neg(y.to(x).clone(), out=x)),
    "foreach": lambda x, y, c: torch._foreach_add([x], 1)[0],
    "vmap": lambda x, y, c: torch.vmap(lambda row: row.to(c["device"]) + 1)(x),
    "randn": lambda x, y, c: torch.randn(2, 2, device=c["device"]).mul(0),
    "rand_like": lambda x, y, c: torch.rand_like(x.float()).mul(0),
    "dropout": lambda x, y, c: F.dropout(x.float(), 0.5).mul(0),
    "idle dropout": lambda x, y, c: F.dropout(x, 0.5, training=False),
    "own generator": lambda x, y, c: torch.rand(2, 2, device=x.device, generator=torch.Generator(x.device)).mul(0),
    "seed the card": lambda x, y, c: torch.cuda.manual_seed(c["number"]) or x,
}
AUTOCAST = {
    "matmul": lambda x: x @ x.float(),
    "linear": lambda x: F.linear(x, x, x[0]),
    "einsum": lambda x: torch.einsum("ij,jk->ik", x, x),
    "convolution": lambda x: F.conv1d(x[None], x[..., None])[0],
    "power": lambda x: x**2,
    "square": lambda x: x.square(),
    "divide into": lambda x: 1 / (x.abs() + 1),
    "softmax": lambda x: x.softmax(-1),
    "sum": lambda x: x.sum(0).repeat(2, 1),
    "mean": lambda x: x.mean(0).repeat(2, 1),
    "cumsum": lambda x: x.cumsum(0),
    "layer_norm": lambda x: F.layer_norm(x, (2,), eps=1.0),
    "normalize": lambda x: F.normalize(x, eps=1.0),
    "cross_entropy": lambda x: F.cross_entropy(x, torch.tensor([0, 1], device=x.device)).repeat(2, 2),
    "addcmul": lambda x: torch.addcmul(x, x.float(), x),
    "gelu": lambda x: F.gelu(x),
}


def _under_autocast(function):
    def step(x, y, c):
        with torch.autocast("cuda", dtype=c["half"]):
            return function(x.cuda().to(c["half"] if c["number"] % 2 else torch.float32).clamp(-4, 4))

    return step


ALL = {**TRACEABLE, **OTHERS, **{f"autocast {name}": _under_autocast(each) for name, each in AUTOCAST.items()}}


def _in_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def _compiled(function, *arguments):
    torch._dynamo.reset()
    return torch.compile(function, backend="eager")(*arguments)


def _describe(tensor, pool):
    address = tensor.untyped_storage().data_ptr()
    return {
        "is": [str(tensor.device), tensor.is_cuda, str(tensor.dtype), type(tensor).__name__, tensor.is_pinned()],
        "autograd": [tensor.is_leaf, tensor.requires_grad],
        "same as": [index for index, other in enumerate(pool) if other is tensor],
        "shares with": [index for index, other in enumerate(pool) if other.untyped_storage().data_ptr() == address],
    }


def _states():
    return torch.get_rng_state(), torch.cuda.get_rng_state()


def run_program(seed, old_thread, compiles):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    pool, observed = [torch.arange(4.0).view(2, 2), torch.ones(2, 2, device=choose.choice(CARDS))], []
    for _ in range(STEPS):
        name = choose.choice(list(TRACEABLE if choose.random() < 0.3 else ALL))
        x, y = choose.choice(pool[-6:]), choose.choice(pool)
        choices = {
            "device": choose.choice(choose.choice((CARDS, HOSTS))),
            "dtype": choose.choice(FLOATS),
            "half": choose.choice((torch.float16, torch.bfloat16)),
            "number": choose.randrange(10**6, 10**7),
            "data": [[choose.randrange(4), 1.0], [2.0, 3.0]],
        }
        ways = {
            "here": lambda function, *arguments: function(*arguments),
            "in a new thread": _in_a_new_thread,
            "in an old thread": lambda *call: old_thread.submit(*call).result(),
        }
        way = choose.choice(["here", "here", *ways])
        if compiles and name in TRACEABLE and type(choices["device"]) is not int:
            way, ways["compiled"] = "compiled", _compiled
        before = _states()
        try:
            result = ways[way](ALL[name], x, y, choices)
        except (RuntimeError, TypeError, AttributeError) as error:
            observed.append({"step": f"{name}, {way}", "raised": type(error).__name__})
            continue
        drew = [not torch.equal(*pair) for pair in zip(before, _states(), strict=True)]
        observed.append({"step": f"{name}, {way}", "drew on host, card": drew, **_describe(result, pool)})
        pool.append(result)
    gradients = [each.grad for each in pool if each.is_leaf and each.grad is not None]
    observed.append({"gradients": [_describe(each, pool) for each in gradients]})
    return [*observed, {"values": [each.flatten().tolist() for each in (*pool, *gradients)]}]


def run(programs, compiled_programs):
    warnings.simplefilter("ignore")
    with ThreadPoolExecutor(1) as old_thread:
        old_thread.submit(threading.get_ident).result()  # it is running before the card is first named
        return {str(seed): run_program(seed, old_thread, seed < compiled_programs) for seed in range(programs)}
