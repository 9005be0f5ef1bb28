"""The guards, on triton-windows and on torch's Windows wheel."""

import os
import shutil
import tempfile

import pytest

from gpuguard._machine.host import find_vcvars
from tests.support.overlays import overlay
from tests.support.scenarios import scenario_tests


@pytest.fixture(scope="session")
def machine(machine):
    """pytest's own folders are too deep to hold a cache that must stay under 260 characters."""
    folder = tempfile.mkdtemp(prefix="")

    def on_windows(triton=None, overlays=(), **description):
        shadows = [overlay(f"triton-windows=={triton}"), *overlays] if triton else overlays
        return machine(overlays=shadows, env={"SHORT_FOLDER": folder, "CUDA_VISIBLE_DEVICES": "-1"}, **description)

    yield on_windows
    shutil.rmtree(folder, ignore_errors=True)


test_with_torch = scenario_tests(
    "windows_torch",
    [
        "a_kernel_runs_through_eager",
        "kernels_fall_back_with_no_driver",
        "unguarded_torch_compile_needs_cl",
        "a_model_trains_without_cl",
        "a_deep_cache_is_left_before_it_fails",
        "msvc_is_put_on_the_path",
        "a_cl_on_the_path_gets_its_headers",
        "a_translated_msvc_is_understood",
        "a_translated_msvc_is_not_refused",
    ],
    compiler=False,
)
test_with_triton_3_2 = scenario_tests(
    "windows_triton",
    [
        "sm_120_is_unknown_to_triton_3_2",
        "a_long_kernel_name_is_shortened",
        "cuda_utils_from_another_python",
        "a_damaged_or_stale_module_is_built_again",
    ],
    triton="3.2.0.post21",
)
test_with_triton_3_4 = scenario_tests(
    "windows_triton",
    [
        "sm_120_is_unknown_to_an_old_ptxas",
        "no_console_window_opens",
        "a_long_kernel_name_is_shortened",
        "a_deep_cache_is_left_for_a_short_one",
        "msvc_is_found_where_tinycc_is_not_bundled",
    ],
    compiler=False,
)


@pytest.mark.skipif(not find_vcvars(), reason="needs an installed MSVC")
def test_a_real_msvc_off_the_path_compiles(machine):
    script = "import gpuguard, torch; print(torch.compile(lambda x: x * 2 + 1)(torch.ones(2)).tolist())"
    outcome = machine(compiler=False).python("-c", script, env={"PATH": rf"{os.environ['SYSTEMROOT']}\System32"})
    assert "[3.0, 3.0]" in outcome.output
    assert outcome.actions == {("no-compiler", "repaired")}
