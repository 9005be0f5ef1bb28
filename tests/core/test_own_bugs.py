from tests.support import overlays
from tests.support.scenarios import scenario_tests

test_a_bug_in_a_guard_neither_kills_nor_changes_a_job = scenario_tests(
    "own_bugs",
    ["torchs_attention", "xformers_attention", "triton_launches", "compiled_graphs", "scopes"],
    gpu="t4",
    compiler=False,
    overlays=[overlays.unknown_triton],
)
