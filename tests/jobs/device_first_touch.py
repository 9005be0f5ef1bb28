"""Each way in which a job may first name the card. The kernels are borrowed while that very call is under way."""

import io
import threading
import warnings

import numpy
import torch
from torch import nn

HOST = torch.ones(2)


def _checkpoint():
    file = io.BytesIO()
    tag, torch.serialization.location_tag = torch.serialization.location_tag, lambda storage: "cuda:0"
    try:
        torch.save(HOST, file)
    finally:
        torch.serialization.location_tag = tag
    return io.BytesIO(file.getvalue())


def _under(context, make):
    with context:
        return make()


def _draws_the_cards_numbers():
    torch.manual_seed(3)
    hosts_state, first = torch.get_rng_state(), torch.randn(2, device="cuda")
    assert torch.equal(hosts_state, torch.get_rng_state())
    torch.cuda.manual_seed(3)
    return (first == torch.randn(2, device="cuda")).float()


def _inside_autocast():
    scaler, decorator = torch.cuda.amp.GradScaler(), torch.autocast("cuda")
    with torch.autocast("cuda"):
        with torch.autocast("cuda", enabled=False):
            x = torch.eye(2).cuda()
            dtypes = [(x @ x).dtype]
        dtypes.append((x @ x).dtype)
    dtypes += [(x @ x).dtype, decorator(torch.mm)(x, x).dtype]
    assert (dtypes, scaler.is_enabled()) == ([torch.float32, torch.float16] * 2, True)
    return x.sum(0)


def _in_another_thread():
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(2, device="cuda")))
    thread.start()
    thread.join()
    return made[0] * 1


def _as_the_default():
    torch.set_default_device("cuda")
    x = torch.ones(2)
    torch.set_default_device(None)
    return x


def _inside_a_compiled_function():
    def step(x):
        return x.cuda().mul_(2) - 1

    return torch.compile(step, backend="aot_eager", fullgraph=True)(HOST)


WAYS = {
    "cuda": lambda: HOST.cuda(),
    "index": lambda: HOST.to(0),
    "module": lambda: nn.LayerNorm(2).to(0).weight.detach(),
    "factory": lambda: torch.ones(2, device="cuda:0", requires_grad=True).detach(),
    "like": lambda: torch.ones_like(HOST, device="cuda"),
    "arange": lambda: torch.arange(2, device="cuda").float().fill_(1),
    "list": lambda: torch.tensor([1.0, 1.0], device="cuda"),
    "as_tensor": lambda: torch.as_tensor(HOST, device="cuda"),
    "array": lambda: torch.as_tensor(numpy.asarray(HOST), device="cuda"),
    "type": lambda: HOST.type(torch.cuda.FloatTensor),
    "typed constructor": lambda: torch.cuda.FloatTensor([1, 1]),
    "load": lambda: torch.load(_checkpoint(), weights_only=True),
    "generator": lambda: torch.ones(2, device=torch.Generator("cuda").manual_seed(0).device),
    "current device": lambda: torch.ones(2, device=torch.cuda.current_device()),
    "context": lambda: _under(torch.device("cuda"), lambda: torch.ones(2)),
    "inference mode": lambda: _under(torch.inference_mode(), lambda: torch.tensor([1.0, 1.0], device="cuda").clone()),
    "default": _as_the_default,
    "draw": _draws_the_cards_numbers,
    "autocast": _inside_autocast,
    "thread": _in_another_thread,
    "compiled": _inside_a_compiled_function,
}


def check(way):
    warnings.simplefilter("ignore")
    x = WAYS[way]()
    assert (x.device, (x + 1).device, x.tolist(), x.cuda() is x) == (*[torch.device("cuda:0")] * 2, [1, 1], True)
    with torch.inference_mode():
        x.add_(1)
    assert (HOST.tolist(), HOST.is_cuda, torch.cuda.is_available()) == ([1, 1], False, True)
