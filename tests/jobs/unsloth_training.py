"""A few steps of training through unsloth's own RMSNorm, RoPE and cross-entropy kernels, or through plain torch."""

import torch

from benchmarks.survey import unsloth  # noqa: F401 (it makes the kernels importable)
from benchmarks.survey.cases import EPSILON, angles, rms_norm, rotate


def losses(with_kernels, steps):
    from unsloth.kernels.cross_entropy_loss import fast_cross_entropy_loss
    from unsloth.kernels.rms_layernorm import Fast_RMS_Layernorm
    from unsloth.kernels.rope_embedding import Fast_RoPE_Embedding

    torch.manual_seed(0)
    embed, head = torch.nn.Embedding(50, 32).cuda(), torch.nn.Linear(32, 50).cuda()
    tokens, weight = torch.randint(50, (2, 7)).cuda(), torch.rand(32).cuda()
    cos, sin = (table.cuda() for table in angles(7, 8))
    optimizer, curve = torch.optim.SGD([*embed.parameters(), *head.parameters()], lr=1), []
    for _ in range(steps):
        if with_kernels:
            heads = Fast_RMS_Layernorm.apply(embed(tokens), weight, EPSILON, False).view(2, 7, 2, 16)
            loss = fast_cross_entropy_loss(head(Fast_RoPE_Embedding.apply(heads.clone(), cos, sin).flatten(2)), tokens)
        else:
            heads = rms_norm(embed(tokens), weight).view(2, 7, 2, 16)
            logits = head(rotate(heads, cos[:, None], sin[:, None]).flatten(2))
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return curve


def both_curves():
    return losses(True, 5), losses(False, 5)
