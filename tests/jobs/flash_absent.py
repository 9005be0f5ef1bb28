"""transformers and diffusers, told to use packages that are not installed."""

import copy
import importlib.util
import sys

import pytest
import torch
import transformers

import gpuguard  # noqa: F401
from tests.jobs import flash_remote_code as remote_code
from tests.jobs.attention_support import configured, refuses, reports

MISSING = "attention-package-missing"
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def models(config, implementation="flash_attention_2", kind=transformers.AutoModelForCausalLM):
    eager, flash = (
        kind.from_config(copy.deepcopy(config), attn_implementation=each) for each in ("eager", implementation)
    )
    flash.load_state_dict(eager.state_dict())
    return eager.eval(), flash.eval()


def llama():
    return transformers.LlamaConfig(**SIZES, num_key_value_heads=1, initializer_range=0.3)


def a_strict_job_is_refused_and_a_misspelling_stands():
    with refuses(MISSING, ImportError), configured(mode="strict"):
        models(llama())
    with reports(), pytest.raises(ValueError, match="not supported"):
        models(llama(), "flash_attention_two")


def padded_batches_and_generation():
    ids, mask = torch.randint(1, 64, (2, 6)), torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    for implementation in ("flash_attention_3", "flash_attention_2"):
        with reports(MISSING, "fell-back"):
            want, got = (
                model.generate(ids, attention_mask=mask, max_new_tokens=3, do_sample=False, pad_token_id=0)
                for model in models(llama(), implementation)
            )
        assert torch.equal(got, want)


def packed_documents_stay_apart_and_the_soft_cap_holds():
    sizes = {**SIZES, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.5, "sliding_window": 3}
    eager, flash = models(transformers.Gemma2Config(**sizes, attn_logit_softcapping=0.5))
    documents = torch.randint(1, 64, (1, 9)).split([4, 5], 1)
    got = flash(torch.cat(documents, 1), position_ids=torch.tensor([[*range(4), *range(5)]])).logits
    torch.testing.assert_close(got, torch.cat([eager(each).logits for each in documents], 1), rtol=1e-4, atol=1e-4)


def a_model_whose_classes_are_built_on_the_package():
    config = transformers.ModernBertConfig(**SIZES, pad_token_id=0, reference_compile=False, local_attention=4)
    ids, mask = torch.randint(1, 64, (2, 8)), torch.tensor([[1] * 5 + [0] * 3, [1] * 8])
    with reports(MISSING, "fell-back"):
        eager, flash = models(config, kind=transformers.AutoModel)
    assert flash.config._attn_implementation == "flash_attention_2"
    want, got = (model(ids, attention_mask=mask)[0][mask.bool()] for model in (eager, flash))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)  # its flash path computes in bfloat16


def a_model_with_an_attention_class_for_each_implementation():
    config = transformers.GPTJConfig(vocab_size=64, n_embd=32, n_layer=2, n_head=2, rotary_dim=8, initializer_range=0.3)
    ids, mask = torch.randint(1, 64, (2, 6)), torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    want, got = (model.half()(ids, attention_mask=mask).logits[mask.bool()] for model in models(config))
    torch.testing.assert_close(got, want, rtol=2e-2, atol=2e-2)


def remote_code_keeps_packed_documents_apart():
    for opening in remote_code.SERVED:
        model = remote_code.load(opening)
        documents = torch.randn(9, 2, 8).split([4, 5])
        with reports(MISSING, "fell-back"):
            got = model(llama_on_flash())(torch.cat(documents), torch.tensor([0, 4, 9], dtype=torch.int32))
        want = torch.cat([remote_code.attend(each) for each in documents])
        torch.testing.assert_close(got, want, msg=opening)


def remote_code_that_cannot_be_served_keeps_its_error():
    for opening, reason in remote_code.REFUSED.items():
        model = remote_code.load(opening)
        attention = sys.modules[f"{model.__module__.partition('.')[0]}.attention"]
        before = dict(vars(attention))
        with reports(MISSING, "raised"), pytest.raises(ImportError, match="FlashAttention2") as caught:
            model(llama_on_flash())
        assert reason in "".join(caught.value.__notes__)
        assert vars(attention) == before


def a_model_with_attention_sinks_keeps_its_error():
    config = transformers.GptOssConfig(**SIZES, num_key_value_heads=1, num_local_experts=4, head_dim=16)
    with pytest.raises((ImportError, ValueError)):
        models(config)


def llama_on_flash():
    config = llama()
    config._attn_implementation = "flash_attention_2"
    return config


def the_paged_form_is_served_where_the_release_has_it():
    if transformers.__version__.startswith("4."):
        with reports(), pytest.raises(ValueError, match="not supported"):
            models(llama(), "paged|flash_attention_2")
    else:
        ids = torch.randint(1, 64, (1, 6))
        torch.testing.assert_close(*(model(ids).logits for model in models(llama(), "paged|flash_attention_2")))


def diffusers_backends():
    from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn

    q, k, v = torch.randn(3, 2, 6, 2, 8)
    for backend in ("flash", "flash_varlen", "_flash_varlen_3", "sage", "sage_varlen", "_sage_qk_int8_pv_fp16_cuda"):
        want = dispatch_attention_fn(q, k, v, scale=0.2)
        with reports(MISSING, "fell-back"), attention_backend(backend):
            torch.testing.assert_close(dispatch_attention_fn(q, k, v, scale=0.2), want)
    with refuses(MISSING), configured(mode="repair"), attention_backend("sage"):
        pass


def look_ups_still_find_nothing():
    assert not transformers.utils.is_flash_attn_2_available()
    assert not any(map(importlib.util.find_spec, ("flash_attn", "flash_attn_interface", "sageattention")))
