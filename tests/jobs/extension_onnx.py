"""ONNX Runtime's sessions, in a job that does not import torch."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import gpuguard

ON_CARD = ["CUDAExecutionProvider", "CPUExecutionProvider"]


def session():
    model = str(Path(onnxruntime.__file__).parent / "datasets" / "sigmoid.onnx")
    onnxruntime.InferenceSession(model, providers=ON_CARD[1:])
    assert gpuguard.report()["events"] == []
    x = np.linspace(-2, 2, 60, dtype=np.float32).reshape(3, 4, 5)
    got = onnxruntime.InferenceSession(model, providers=ON_CARD, provider_options=[{}, {}]).run(None, {"x": x})[0]
    np.testing.assert_allclose(got, 1 / (1 + np.exp(-x)), atol=1e-5)
    with gpuguard.guard(mode="repair"), pytest.raises(gpuguard.GuardError):
        onnxruntime.InferenceSession(model, None, [("CUDAExecutionProvider", {})])
    return "libcudnn" in Path("/proc/self/maps").read_text()
