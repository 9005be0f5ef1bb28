"""Train a small diffusers UNet with xformers attention, beside a copy with plain attention. It needs both libraries.

python examples/diffusion.py [float16|bfloat16]  # any computer: on a CPU, xformers itself has no kernel
GPUGUARD_MODE=off python examples/diffusion.py   # what happens without the guard
"""

import copy
import sys

import torch
from diffusers import UNet2DConditionModel
from diffusers.models.attention_processor import AttnProcessor, XFormersAttnProcessor

import gpuguard


def train(unet, dtype):
    """Learn to predict the noise in one batch. Return the losses, and the last prediction."""
    torch.manual_seed(1)
    image, noise, text = (torch.randn(shape).to(unet.device) for shape in [(2, 4, 4, 4), (2, 4, 4, 4), (2, 5, 16)])
    optimizer, losses = torch.optim.SGD(unet.parameters(), lr=0.05), []
    for _ in range(4):
        with torch.autocast(unet.device.type, dtype, enabled=dtype != torch.float32):
            prediction = unet(image + noise, 3, text).sample.float()
        loss = torch.nn.functional.mse_loss(prediction, noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, prediction.detach()


def compare(device, dtype):
    torch.manual_seed(0)
    plain = UNet2DConditionModel(
        block_out_channels=(64,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=1,
    ).to(device)
    plain.set_attn_processor(AttnProcessor())
    efficient = copy.deepcopy(plain)
    if torch.cuda.is_available():
        efficient.enable_xformers_memory_efficient_attention()
    else:  # diffusers itself refuses that call without a GPU
        efficient.set_attn_processor(XFormersAttnProcessor())
    return train(efficient, dtype), train(plain, dtype)


if __name__ == "__main__":
    dtype = getattr(torch, sys.argv[1]) if len(sys.argv) > 1 else torch.float32
    (losses, prediction), (plain_losses, plain) = compare("cuda" if torch.cuda.is_available() else "cpu", dtype)
    for step, (loss, plain_loss) in enumerate(zip(losses, plain_losses, strict=True)):
        print(f"step {step}: loss {loss:.4f} with xformers, {plain_loss:.4f} with plain attention")
    print(f"largest difference between the predictions: {(prediction - plain).abs().max():.1e}")
    print("events:", [(event["code"], event["action"]) for event in gpuguard.report()["events"]])
