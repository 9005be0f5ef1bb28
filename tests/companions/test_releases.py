"""Which release of a companion goes with which torch."""

import pytest
from packaging.specifiers import SpecifierSet

from gpuguard._compat.builds import releases
from gpuguard._compat.companions import builds_of, release_misfit


@pytest.mark.parametrize(
    ("name", "version", "torch", "pin", "fits"),
    [
        ("torchvision", "0.21.0", "2.8.0+cu128", "==2.6.0", False),
        ("torchvision", "0.24.0", "2.9.1+cu128", "==2.9.0", True),
        ("torchvision", "0.29.2", "2.13.0+cpu", ">=2.14.0", False),
        ("torchvision", "0.29.2", "2.17.0.dev20261201+cu132", ">=2.14.0", True),
        ("torchvision", "0.23.0", "2.8.0", "==2.*", True),
        ("torchao", "0.18.0", "2.8.0", "", False),
        ("torchao", "0.16.0", "2.6.0", "", True),
        ("torchao", "0.13.0", "2.5.1", "", False),
        ("torchao", "", "2.5.1", "", True),
        ("torchcodec", "0.10.0", "2.9.1", "", False),
        ("torchcodec", "0.7.0", "2.9.1", "", False),
        ("torchcodec", "1.0.0", "2.16.0", "", True),
    ],
)
def test_misfits(name, version, torch, pin, fits):
    assert (release_misfit(name, version, torch, SpecifierSet(pin)) is None) == fits


@pytest.mark.parametrize("name", ["torchao", "torchcodec"])
def test_no_advised_release_is_a_misfit(name):
    advised = {row.torch: builds_of(name).release_for(row.torch) for row in releases()}
    assert all(advised[torch] for torch in ("2.6.0", "2.8.0", "2.16.0"))
    assert not any(release_misfit(name, version, torch) for torch, version in advised.items() if version)


@pytest.mark.parametrize(
    ("arguments", "release"),
    [
        (("torchvision", "2.8.0+cu128"), "0.23.0"),
        (("torchao", "2.6.0+cu118"), "0.16.0"),
        (("torchao", "2.8.0", SpecifierSet("<0.16")), "0.15.0"),
        (("bitsandbytes", "2.1.2+cu121"), "0.45.5"),
        (("bitsandbytes", "2.6.0+cu124"), "0.48.2"),
        (("bitsandbytes", "2.16.0+cu132"), "0.51.0"),
        (("torchvision", "2.8.0a0+5228986c39.nv25.06"), None),
        (("mmcv", "2.8.0"), None),
    ],
)
def test_fitting_releases(arguments, release):
    assert builds_of(arguments[0]).release_for(*arguments[1:]) == release
