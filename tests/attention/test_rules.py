import pytest

from gpuguard._compat.architectures import parse_targets
from gpuguard._packages.xformers.rules import family, why_operator_unsupported

WHEEL = "7.5 8.0+PTX 9.0a"


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        ("fa2F@2.5.7-pt", "fa2"),
        ("fa3F_splitKV@2.8.0", "fa3"),
        ("flshattB@v2.3.6", "flshatt"),
        ("cutlassF", "cutlass"),
        ("cutlassB-pt", "cutlass"),
    ],
)
def test_both_directions_of_an_operator_share_a_family(operator, expected):
    assert family(operator) == expected


@pytest.mark.parametrize(
    ("operator", "built_for", "card", "reason"),
    [
        ("fa3F@2.8", WHEEL, 86, ""),
        ("fa3F@2.8", WHEEL, 90, ""),
        ("fa3B@2.8", WHEEL, 100, "end the process"),
        ("fa3F@2.8", "", 120, "end the process"),
        ("fa2F@2.7", WHEEL, 120, ""),
        ("fa2F@2.7", "7.5+PTX", 86, "not built for sm_86"),
        ("fa2F@2.7", "8.6", 90, "not built for sm_90"),
        ("cutlassF", "5.0+PTX 6.0 6.1 7.0 7.5 8.0+PTX 9.0", 89, ""),
        ("cutlassF", "5.0+PTX", 61, ""),
        ("cutlassF", "7.0", 75, "garbage"),
        ("cutlassB", "7.5+PTX", 86, "garbage"),
        ("cutlassF", "5.0+PTX 8.0", 90, "built for sm_50"),
        ("cutlassF", WHEEL, 61, "not built for sm_61"),
        ("cutlassF", "", 61, ""),
    ],
)
def test_which_operators_must_not_run(operator, built_for, card, reason):
    found = why_operator_unsupported(operator, parse_targets(built_for), card)
    assert reason in found
    assert bool(found) == bool(reason)
