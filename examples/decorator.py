"""A forward with its own fallback, for a failure in code that gpuguard does not patch.

The fast path here builds a C++ kernel on first use, with a compiler that the example has taken away.
"""

import ctypes
import os
import tempfile

import torch

import gpuguard


class Swish(torch.nn.Module):
    def plain(self, x):
        return x * x.sigmoid()

    @gpuguard.guard(fallback=plain)
    def forward(self, x):
        from torch._inductor.codecache import CppCodeCache

        library = CppCodeCache.load(
            '#include <cmath>\nextern "C" void swish(float* x, int n) { while (n--) x[n] /= 1 + std::exp(-x[n]); }'
        )
        result = x.clone()
        library.swish(ctypes.c_void_p(result.data_ptr()), result.numel())
        return result


with tempfile.TemporaryDirectory() as empty_cache:
    os.environ.update(CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=empty_cache)
    model, x = Swish(), torch.randn(5)
    for _ in range(3):  # only the first call tries the fast path
        torch.testing.assert_close(model(x), torch.nn.functional.silu(x))

for event in gpuguard.report()["events"]:
    print(f"{event['scope']} survived {event['code']}, and used its fallback {event['count']} times.")
