"""Advice is worded for the tool that manages the environment."""

import sys
from pathlib import PurePosixPath

import pytest

from gpuguard._compat.builds import INDEX
from gpuguard._core.fixes import Install, Uninstall
from gpuguard._diagnosis.commands import Shell
from gpuguard._machine.manager import Manager, read_manager
from tests.companions.sites import write
from tests.fix import wheels
from tests.fix.support import UV, Sandbox, linux_only

APP = PurePosixPath("/app")
CHANGES = (Install(("torch==2.8.0+cu128",), f"{INDEX}/cu128"), Install(("xformers==0.0.32",), no_deps=True))
CONDAS = frozenset(["torch"])


@pytest.mark.parametrize(
    ("manager", "lines"),
    [
        (
            Manager("pip", APP, CONDAS),
            [
                "conda install --prefix /app --channel conda-forge 'pytorch=2.8.0=cuda*' 'cuda-version>=12.8,<13'",
                "python -m pip install --no-deps xformers==0.0.32",
            ],
        ),
        (
            Manager("pixi", APP, CONDAS, has_pip=False),
            [
                "pixi add --manifest-path /app --frozen 'pytorch=2.8.0=cuda*' 'cuda-version>=12.8,<13'",
                "pixi add --manifest-path /app --frozen --pypi xformers==0.0.32",
                "pixi install --manifest-path /app",
            ],
        ),
        (
            Manager("external"),
            [
                "This Python is externally managed. Lay an environment over it, and start the job there:",
                "python -m venv --system-site-packages gpu-env",
                f"gpu-env/bin/python -m pip install torch==2.8.0+cu128 --index-url {INDEX}/cu128",
                "gpu-env/bin/python -m pip install --no-deps xformers==0.0.32",
            ],
        ),
    ],
    ids=["conda", "pixi", "external"],
)
def test_no_installer_writes_over_what_another_manages(manager, lines):
    assert Shell("posix", manager=manager).fix(*CHANGES).splitlines() == lines


def test_poetry_is_told_to_keep_it():
    assert Shell("posix", manager=Manager("poetry")).fix(*CHANGES).endswith("`poetry install` takes this back.")


@pytest.mark.parametrize(
    ("files", "installer", "expected"),
    [
        (["conda-meta/pytorch-2.5.1-cuda_0.json"], "conda", ("pip", {"torch"})),
        (["conda-meta/pytorch-2.5.1-cuda_0.json"], "pip", ("pip", set())),
        (["conda-meta/pytorch-2.5.1-cuda_0.json", "conda-meta/pixi"], "", ("pixi", {"torch"})),
        (["../pyproject.toml", "../uv.lock"], "uv", ("uv project", set())),
        ([], "Poetry 2.1.3", ("poetry", set())),
    ],
    ids=["conda", "pip over conda", "pixi", "uv project", "Poetry"],
)
def test_the_manager_is_read_from_the_environment(tmp_path, monkeypatch, files, installer, expected):
    (prefix := tmp_path / ".venv").mkdir()
    packages = {"site/torch-2.5.1.dist-info/INSTALLER": installer, "site/pip-25.0.dist-info/INSTALLER": "pip"}
    write(prefix, dict.fromkeys(files, "") | packages)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "prefix", str(prefix))
        patch.setattr(sys, "path", [str(prefix / "site")])
        manager = read_manager()
    assert (manager.kind, manager.by_conda) == expected


@linux_only
def test_the_commands_for_a_uv_project_outlast_the_next_sync(tmp_path):
    box, mirror = Sandbox(tmp_path), tmp_path / "cu128"
    wheels.stack(box.index, "2.6.0+cu124", "torchvision", "xformers", is_plain=True)
    wheels.stack(mirror, "2.7.1+cu128", "torchvision")
    for folder in (box.index, mirror):
        wheels.write_index(folder)
    needs = '["torch==2.6.0", "torchvision==0.21.0", "xformers"]'
    write(box.home.parent, {"pyproject.toml": f'[project]\nname = "app"\nversion = "1"\ndependencies = {needs}\n'})
    box.succeed(UV, "sync")
    steps = Install(("torch==2.7.1+cu128", "torchvision==0.22.1+cu128"), mirror.as_uri()), Uninstall(("xformers",))
    commands = Shell("posix", manager=Manager("uv project", box.home.parent)).fix(*steps)
    box.succeed("sh", "-ec", f'uv() {{ "$UV" "$@"; }}\n{commands}\nuv sync --locked')
    assert (box.versions()["torch"], "xformers" in box.versions()) == ("2.7.1+cu128", False)
