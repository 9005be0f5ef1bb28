"""Faults that strike while torch's compiler is being imported."""

import os
import pwd

import gpuguard  # noqa: F401


def compile_without_a_user_name():
    def unknown(uid):
        raise KeyError(f"getpwuid(): uid not found: {uid}")

    pwd.getpwuid = unknown
    import torch._inductor.codecache

    return torch._inductor.codecache.PyCodeCache.load("answer = 42").answer


def write_to_the_cache():
    import torch

    torch.optim.SGD([torch.ones(1)], lr=1)  # this imports Dynamo
    from torch._inductor.codecache import PyCodeCache

    module = PyCodeCache.load("answer = 42")
    return module.answer, module.__file__.startswith(os.environ["XDG_CACHE_HOME"])
