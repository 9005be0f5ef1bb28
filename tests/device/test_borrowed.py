"""Borrowed kernels, on a card whose memory the host cannot touch."""

import re
from importlib.metadata import version

import pytest

from tests.device.machines import card_without_code
from tests.support.overlays import overlay
from tests.support.scenarios import scenario_tests

pytestmark = pytest.mark.stack

CARD = {"gpu": card_without_code(), "protect_memory": True}
ON_ANY_SUCH_CARD = [
    "half_precision_sums_in_float32",
    "layers_that_torch_computes_otherwise_on_a_card",
    "attention",
    "a_card_rejects_these",
]
EXCUSED = {
    # These samples count on a host tensor without dimensions being refused, or on a check in CUDA's code alone.
    r"clamp_(max|min)|__r(mod|pow|sub)__|median|gather": "accepted what should raise",
    # The CPU has these types, and no tensor or no dense kernel is there to refuse them.
    r"broadcast_shapes|sparse.sampled_addmm|angle": "accepted$",
    r"sparse.mm.reduce|narrow_copy": "NotImplementedError",  # a card lacks them too
    r"fft.ihfft[2n]": "out",  # torch gives other values through out=, on the CPU too
}
if version("torch").startswith("2.1."):
    EXCUSED |= {
        r".*": "float16: accepted$",  # later releases gave a card these kernels
        r"nn.functional.adaptive_avg_pool2d": "int64: accepted$",
        r"cat": "accepted what should raise",  # an empty input is also the output
        r"max_pool2d_with_indices_backward": "out",  # the sample's function drops `out`
        r"nonzero_static": "NotImplementedError",  # a card lacks it too
    }

test_without_cublas = scenario_tests(
    "borrowed",
    [
        "half_precision_keeps_its_limits_and_bits",
        "random_numbers_are_the_cards_own",
        "writes_change_nothing_beside_them",
        "threads_write_columns_of_one_tensor",
        "only_what_a_view_needs_crosses_the_bus",
        "subclasses_that_lie_about_themselves",
        "sparse_gradients_train",
        "an_extensions_operator_is_served",
        *ON_ANY_SUCH_CARD,
    ],
    **CARD,
)
test_with_cublas = scenario_tests(
    "borrowed", ["products_and_convolutions_stay_on_the_card", *ON_ANY_SUCH_CARD], cublas=True, **CARD
)


@pytest.mark.thorough
def test_torchs_own_samples(machine):
    types = ["float32", "float16", "bfloat16", "int64"]
    outcome = machine(**CARD, overlays=[overlay("expecttest==0.3.0")]).run("borrowed_op_db:run", types, 1)
    faults = [
        f"{name}: {fault}"
        for name, found in outcome.value["faults"].items()
        for fault in found
        if not any(re.fullmatch(names, name) and re.search(words, fault) for names, words in EXCUSED.items())
    ]
    assert not faults, "\n".join(faults)
    least = {"plain": 1500, "gaps": 1500, "in place": 200, "resized out": 700, "out with gaps": 700}
    least |= {"error inputs": 400, "refused types": 200}
    assert all(outcome.value["tally"][kind] > count for kind, count in least.items()), outcome.value["tally"]
