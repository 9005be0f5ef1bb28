"""bitsandbytes in torch on the card, against its own code for the CPU and torch's optimizers."""

import copy
import io

import bitsandbytes as bnb
import pytest
import torch
from bitsandbytes import functional
from torch.testing import assert_close

import gpuguard

TYPES = (torch.float16, torch.bfloat16, torch.float32)


def four_bit_formats():
    torch.manual_seed(0)
    for kind, dtype, count in ((k, d, n) for k in ("nf4", "fp4") for d in TYPES for n in (191, 200_000)):
        values = torch.randn(count).to(dtype)
        values[64:128] = 0
        packed, state = functional.quantize_4bit(values.cuda(), quant_type=kind, blocksize=64)
        table, scales = (
            functional.get_4bit_type(kind, "cpu").double(),
            state.absmax.cpu().double().repeat_interleave(64)[:count],
        )
        assert_close(state.absmax.cpu(), torch.stack([block.abs().max().float() for block in values.split(64)]))
        codes = torch.stack([packed.cpu() >> 4, packed.cpu() & 15], 2).view(-1)[:count].long()
        errors = (table[:, None] * scales - values.double()).abs()
        assert (errors.gather(0, codes[None])[0] <= errors.amin(0) + 1e-4 * scales).all()
        restored = functional.dequantize_4bit(packed, state).cpu().view(-1)
        assert_close(restored, (table[codes] * scales).to(dtype), atol=1e-4, rtol=1e-2)


def eight_bit_blocks():
    values = torch.randn(70_001)
    codes, state = functional.quantize_blockwise(values.cuda(), blocksize=256)
    want_codes, want = functional.quantize_blockwise(values, blocksize=256)
    assert_close(state.absmax.cpu(), want.absmax)
    assert (codes.cpu() != want_codes).float().mean() < 1e-3  # ties
    assert_close(
        functional.dequantize_blockwise(codes, state).cpu(), functional.dequantize_blockwise(codes.cpu(), want)
    )


def four_bit_layers():
    for dtype, is_nested, batch in ((d, n, b) for d in TYPES for n in (False, True) for b in (1, 5)):
        layer = bnb.nn.Linear4bit(128, 96, compute_dtype=dtype, compress_statistics=is_nested, quant_type="nf4").cuda()
        assert (layer.weight.dtype, layer.weight.numel()) == (torch.uint8, 128 * 48)
        torch.save((layer.weight.data, layer.weight.quant_state.as_dict(packed=True)), file := io.BytesIO())
        packed, saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
        weight = functional.dequantize_4bit(packed, functional.QuantState.from_dict(saved, "cpu")).double()
        x = torch.randn(batch, 128, dtype=dtype, device="cuda", requires_grad=batch > 1)
        out, tolerance = layer(x), {"atol": torch.finfo(dtype).eps * 8, "rtol": 0}
        assert_close(out.double().cpu(), x.double().cpu() @ weight.T + layer.bias.double().cpu(), **tolerance)
        if batch > 1:
            assert_close(torch.autograd.grad(out.sum(), x)[0][0].double().cpu(), weight.sum(0), **tolerance)


def eight_bit_layers():
    a, b = (torch.randint(-128, 128, (rows, 3000), dtype=torch.int8) for rows in (3, 5))
    a[0] = b[0] = -128
    assert torch.equal(functional.int8_linear_matmul(a.cuda(), b.cuda()).cpu(), (a.long() @ b.long().T).int())
    for threshold in (0.0, 3.0):
        plain, x = torch.nn.Linear(256, 64).half(), (torch.randn(7, 256) * 1.5).half()
        outs = []
        for device in ("cuda", "cpu"):
            layer = bnb.nn.Linear8bitLt(256, 64, has_fp16_weights=False, threshold=threshold).half().eval()
            layer.load_state_dict(plain.state_dict())
            given = x.to(device, copy=True).requires_grad_()
            out = layer.to(device)(given * 1)
            outs.append([out.cpu(), torch.autograd.grad(out.sum(), given)[0].cpu()])
            assert layer.weight.dtype == torch.int8
        assert_close(*outs, atol=1e-2, rtol=0)
        assert_close(outs[0][0].float(), plain.float()(x.float()), atol=5e-2, rtol=0)


def trained(make, device, count=5000, steps=4):
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(count, generator=generator)
    weights = torch.nn.Parameter(start.to(device, copy=True))
    optimizer = make([weights])
    for step in range(steps):
        weights.grad = (start + torch.randn(count, generator=generator) / 4).to(device)
        optimizer.step()
        if step == 1:
            saved, optimizer = copy.deepcopy(optimizer.state_dict()), make([weights])
            optimizer.load_state_dict(saved)
    return weights.detach().cpu() - start


def optimizers():
    functional.is_on_gpu = lambda tensors: True  # it keeps its own steps for the CPU from being reached
    own, theirs = bnb.optim, torch.optim
    adam, sgd, rms = {"lr": 1e-2, "weight_decay": 0.01}, {"lr": 1e-2, "momentum": 0.9}, {"lr": 1e-2, "alpha": 0.9}
    for name, reference, options in (
        ("AdamW", theirs.AdamW, adam),
        ("SGD", theirs.SGD, sgd),
        ("RMSprop", theirs.RMSprop, rms),
        ("Adagrad", theirs.Adagrad, {"lr": 1e-2}),
        ("Lion", own.Lion32bit, {"lr": 1e-2}),
        ("AdEMAMix", own.ademamix._ReferenceAdEMAMix, {"lr": 1e-2, "weight_decay": 0.01}),
    ):
        want = trained(lambda p, kind=reference, options=options: kind(p, **options), "cpu", 5120)
        for bits, tolerance in ((32, 1e-3), (8, 0.06)):
            kind = getattr(own, name if bits == 32 else f"{name}8bit")
            got = trained(lambda p, kind=kind, options=options: kind(p, **options), "cuda", 5120)
            assert (got - want).norm() / want.norm() < tolerance, (name, bits)
    weights = torch.nn.Parameter(torch.full((200_000,), 0.01, device="cuda"))
    weights.grad = torch.randn_like(weights)
    own.LAMB32bit([weights], lr=0.5).step()  # it limits a step to the weights' norm
    assert (weights - 0.01).norm().item() == pytest.approx(0.5 * 0.01 * 200_000**0.5, rel=1e-3)


def paged_optimizers():
    for paged, plain in (
        (bnb.optim.PagedAdamW8bit, bnb.optim.AdamW8bit),
        (bnb.optim.PagedAdamW32bit, bnb.optim.AdamW32bit),
    ):
        assert torch.equal(trained(paged, "cuda", 150_001, 2), trained(plain, "cuda", 150_001, 2))


def what_is_not_served_is_refused_before_any_write():
    weights = torch.nn.Parameter(torch.ones(5000, device="cuda"))
    weights.grad = torch.ones_like(weights)
    with pytest.raises(gpuguard.GuardError, match="nothing stands in for cadam_static_8bit"):
        bnb.optim.Adam8bit([weights], block_wise=False).step()
    assert (weights == 1).all()


def one_layer():
    return bnb.nn.Linear4bit(64, 64).cuda()(torch.ones(2, 64, device="cuda")).shape
