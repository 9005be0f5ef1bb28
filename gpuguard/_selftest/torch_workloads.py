"""Small steps of a model in torch's own terms, each beside its plain reference."""

import torch
from torch import Tensor

HEADS = (1, 2, 128, 64)
LAYER = [(16, 64), (64, 32)]


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def plain_causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = query @ key.mT / query.shape[-1] ** 0.5
    is_future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return torch.matmul(scores.masked_fill(is_future, -torch.inf).softmax(-1), value)


def layer(batch: Tensor, weight: Tensor) -> Tensor:
    return torch.tanh(batch @ weight / 8)
