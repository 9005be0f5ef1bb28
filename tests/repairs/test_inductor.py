"""Inductor's caches, its workers and its static launcher."""

import sys

import pytest

from gpuguard._machine.packages import installed_version
from tests.support.scenarios import scenario_tests

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses the simulator and g++")
in_each_release = pytest.mark.stack("2.6", "2.8", "2.16")

test_cache = in_each_release(
    scenario_tests(
        "repairs_inductor",
        [
            "sound_caches_are_left_in_peace",
            "a_warm_call_has_no_frame_of_ours",
            "damaged_python",
            "a_damaged_cubin_behind_a_cached_graph",
            "a_damaged_best_config",
            "a_damaged_cpu_kernel",
            "torch_copes_with_damaged_pickles",
            "damaged_timings",
            "strict_mode_refuses",
            "a_race_is_waited_out",
            "a_rename_that_windows_always_refuses",
            *(["the_static_launcher_overflows"] if (installed_version("torch") or "").startswith("2.8.") else []),
            "workers_meet_damage",
        ],
        gpu="rtx4090",
    )
)
test_file_system = pytest.mark.usefixtures("mounts")(
    scenario_tests("repairs_inductor", ["a_read_only_cache", "a_full_cache", "a_noexec_cache"], gpu="rtx4090")
)


@pytest.mark.stack("2.1", "2.8")
def test_a_user_with_no_name(machine):
    nameless = dict.fromkeys(["LOGNAME", "USER", "LNAME", "USERNAME", "TORCHINDUCTOR_CACHE_DIR"])
    computer = machine(env=nameless)
    outcome = computer.run("repairs_startup:compile_without_a_user_name", env={"TMPDIR": computer.scratch})
    assert (outcome.value, outcome.actions) == (42, {("cache-unusable", "repaired")})


@pytest.mark.stack("2.1", "2.8")
def test_a_folder_that_cannot_be_created(machine):
    outcome = machine(env={"TORCHINDUCTOR_CACHE_DIR": "/dev/null/inductor"}).run("repairs_startup:write_to_the_cache")
    assert (outcome.value, outcome.actions) == ([42, True], {("cache-unusable", "repaired")})
