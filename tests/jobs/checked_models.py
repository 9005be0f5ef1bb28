"""What Inductor writes, compared with the same model in float64 on the CPU."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.jobs.checked_kernels import logged_launches


class Decoder(nn.Module):
    """Its kernels gather, reduce in two ways, scan, and scatter with atomics."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(50, 24), nn.LayerNorm(24), nn.Linear(24, 50)

    def forward(self, tokens):
        hidden = F.gelu(self.norm(self.embed(tokens))).cumsum(1)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), tokens.roll(-1, 1).flatten())


def loss_and_gradients(model, tokens):
    loss = model(tokens)
    return [each.cpu().double() for each in (loss, *torch.autograd.grad(loss, list(model.parameters())))]


def a_training_step():
    torch.manual_seed(0)
    model, tokens, before = Decoder(), torch.randint(50, (3, 11)), len(logged_launches())
    wanted = loss_and_gradients(copy.deepcopy(model).double(), tokens)
    assert_close(loss_and_gradients(torch.compile(model.cuda()), tokens.cuda()), wanted, atol=1e-5, rtol=1e-5)
    launches = logged_launches()[before:]
    assert {launch["computed"] for launch in launches} == {True}
    return sorted({(launch["image"], launch["arch"]) for launch in launches})


def flex_attention():
    """One of Inductor's templates, which multiplies on tensor cores."""
    from torch.nn.attention.flex_attention import flex_attention

    def tilt(score, batch, head, query, key):
        return score + (key - query) / 16

    q, k, v = torch.randn(3, 1, 2, 64, 16).half()
    got = torch.compile(flex_attention)(q.cuda(), k.cuda(), v.cuda(), tilt)
    scores = q.double() @ k.double().mT / 4 + (torch.arange(64) - torch.arange(64)[:, None]) / 16
    assert_close(got.cpu().double(), scores.softmax(-1) @ v.double(), atol=5e-3, rtol=0)
    assert logged_launches()[-1]["computed"]
