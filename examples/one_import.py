"""One import, and a job outlives a real toolchain failure. It needs torch, and no GPU.

To have a failure to show on any computer, the example first points torch at compilers that do not exist.
"""

import os
import tempfile

import torch

import gpuguard

model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 2))
batch = torch.randn(4, 8)

with tempfile.TemporaryDirectory() as empty_cache:
    os.environ.update(CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=empty_cache)
    output = torch.compile(model)(batch)  # without gpuguard, the job ends here

torch.testing.assert_close(output, model(batch))
for event in gpuguard.report()["events"]:
    print(f"Survived {event['code']} ({event['action']}), with the results of the plain model.")
