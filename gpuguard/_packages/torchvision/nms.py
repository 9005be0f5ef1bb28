"""Non-maximum suppression. The overlaps are computed on the boxes' device, and the greedy pass on the host."""

import torch
from torch import Tensor

_PAIRS_AT_ONCE = 1 << 22


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    if boxes.dim() != 2 or boxes.shape[1] != 4 or scores.shape != boxes.shape[:1]:
        raise RuntimeError(f"nms takes boxes [N, 4] and scores [N], not {list(boxes.shape)} and {list(scores.shape)}")
    waiting, boxes = scores.sort(descending=True, stable=True).indices, boxes.detach()
    kept = [waiting[:0]]
    while count := len(waiting):
        best = waiting[: max(_PAIRS_AT_ONCE // count, 1)]
        suppresses = (_overlaps(boxes[best], boxes[waiting]).double() > threshold).cpu().numpy()
        is_left = torch.ones(count, dtype=torch.bool, device="cpu").numpy()
        for row, victims in enumerate(suppresses):
            if is_left[row]:
                is_left[row + 1 :] &= ~victims[row + 1 :]
        left = torch.from_numpy(is_left).to(boxes.device)
        kept.append(best[left[: len(best)]])
        waiting = waiting[len(best) :][left[len(best) :]]
    return torch.cat(kept)


def _overlaps(some: Tensor, others: Tensor) -> Tensor:
    """Intersection over union, for each pair."""
    sides = (torch.minimum(some[:, None, 2:], others[:, 2:]) - torch.maximum(some[:, None, :2], others[:, :2])).clamp_(
        0
    )
    shared = sides[..., 0] * sides[..., 1]
    return shared / (_areas(some)[:, None] + _areas(others) - shared)


def _areas(boxes: Tensor) -> Tensor:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
