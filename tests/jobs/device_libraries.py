"""Real libraries, told to use the GPU."""

import warnings

import lightning_fabric
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import gpuguard  # noqa: F401

warnings.simplefilter("ignore")
TOKENS = torch.arange(16).view(2, 8)


def _language_model():
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 32, "initializer_range": 0.3}
    return GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)).eval()


def _train(**options):
    model = _language_model()
    expected = model(TOKENS, labels=TOKENS).loss.item()
    arguments = TrainingArguments("out", max_steps=1, report_to="none", save_strategy="no", **options)
    rows = [{"input_ids": row, "labels": torch.cat([torch.tensor([-100]), row[1:]])} for row in TOKENS]
    assert_close(Trainer(model, arguments, train_dataset=rows).train().training_loss, expected, atol=0.05, rtol=0)
    return model.device.type


def trains_in_bfloat16():
    return _train(bf16=True)


def trains_in_float16():
    return _train(fp16=True)


def trains_wherever_it_can():
    return _train()


def loads_and_generates():
    model = _language_model()
    model.save_pretrained("model")
    options = {"max_new_tokens": 4, "pad_token_id": 0}
    loaded = GPT2LMHeadModel.from_pretrained("model", device_map={"": 0})
    assert_close(loaded.generate(TOKENS.cuda(), **options).cpu(), model.generate(TOKENS, **options))
    hosts_state = torch.get_rng_state()
    sampled = loaded.half().generate(TOKENS.cuda(), do_sample=True, **options)
    assert torch.equal(hosts_state, torch.get_rng_state())
    save_file({"tokens": sampled}, "tokens.safetensors")
    return load_file("tokens.safetensors", device=0)["tokens"].device.type


def _denoise(set_up):
    torch.manual_seed(0)
    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("AttnUpBlock2D",)}
    unet, x = UNet2DModel(4, block_out_channels=(32,), layers_per_block=1, **blocks), torch.randn(1, 3, 4, 4)
    with torch.no_grad():
        expected, pipeline = unet(x, 1).sample, DDPMPipeline(unet, DDPMScheduler())
        set_up(pipeline)
        got = pipeline.unet(x.cuda(), 1).sample
    assert_close(got.cpu(), expected, atol=1e-3, rtol=1e-3)
    return got.device.type


def switches_to_xformers():
    return _denoise(lambda pipeline: [pipeline.enable_xformers_memory_efficient_attention(), pipeline.to("cuda")])


def offloads_models():
    return _denoise(DDPMPipeline.enable_model_cpu_offload)


def offloads_layers():
    return _denoise(DDPMPipeline.enable_sequential_cpu_offload)


def accelerates_by_gpu():
    fabric = lightning_fabric.Fabric(accelerator="gpu", precision="16-mixed")
    return fabric.setup(torch.nn.Linear(2, 2))(fabric.to_device(torch.ones(2))).device.type
