import pytest

from gpuguard._core.policy import settings
from gpuguard._executor.runtime import tape

from . import generator
from .support import every_triton


@every_triton
@pytest.mark.parametrize("seed", range(25))
def test_generated_kernels_match_numpy(seed):
    generator.check(seed)


@pytest.mark.parametrize("seed", range(15))
def test_generated_kernels_match_numpy_without_rewrites(seed, monkeypatch):
    monkeypatch.setattr(settings, "rewrites", False)
    generator.check(seed)


@pytest.mark.parametrize("seed", range(100, 130))
def test_results_do_not_depend_on_the_size_of_batches(seed, batch_elements):
    batch_elements(16 << seed % 4)
    generator.check(seed)


@pytest.mark.parametrize("seed", range(200, 230))
def test_results_do_not_depend_on_what_the_host_computes_or_when_the_tape_runs(seed, monkeypatch):
    monkeypatch.setattr(tape, "HOST_ELEMENTS", 16)
    monkeypatch.setattr(tape, "_SEGMENT_STEPS", 3)
    generator.check(seed)
