"""uv projects, conda, Windows' embedded Python, and the Pythons that are left alone."""

import functools
import shutil
import sys
from pathlib import Path

import pytest
import tomlkit

from gpuguard._fix.environment import this_environment
from gpuguard._fix.output import FixError
from gpuguard._fix.project import Project
from gpuguard._fix.sources import Download, Source
from tests.fix import wheels
from tests.fix.support import UV, Installation, linux_only, serving
from tests.fix.wheels import WINDOWS, write_index

PYPROJECT = """\
# My application
[project]
name = "app"
version = "0"
requires-python = ">=3.10"
dependencies = [
    "Torch==2.6.0",  # the paper's release
    'torchvision',
]

[tool.uv]
environments = ["sys_platform == 'linux'"]

[tool.uv.sources]
torch = { index = "old" }  # no GPU at the time
torchvision = { index = "old" }

[[tool.uv.index]]
name = "old"
url = "OLD"
explicit = true
"""


@linux_only
def test_a_uv_project_keeps_the_fix_and_its_comments(sandbox):
    box = sandbox()
    wheels.stack(box.old, "2.6.0+cpu", "torchvision")
    write_index(box.old)
    file = box.home.parent / "pyproject.toml"
    file.write_bytes(PYPROJECT.replace("OLD", box.old.as_uri()).replace("\n", "\r\n").encode())
    box.succeed(UV, "sync")
    before = box.snapshot()
    mirror = box.folder / "mirror"
    wheels.stack(box.index, "2.7.1+cu128", "torchvision")
    (mirror / "cu128").mkdir(parents=True)
    shutil.move(next(box.index.glob("torch-*")), mirror / "cu128")
    write_index(mirror / "cu128")
    with serving(mirror, "ada:s3cret") as server:
        box.fix("--yes", "--torch-index", f"http://ada:s3cret@{server.address}")
        text, fixed = file.read_bytes().decode(), box.versions()
        box.succeed(
            UV, "sync", "--locked", UV_INDEX_PYTORCH_CU128_USERNAME="ada", UV_INDEX_PYTORCH_CU128_PASSWORD="s3cret"
        )
    assert box.versions() == fixed
    assert (fixed["torch"], fixed["torchvision"]) == ("2.7.1+cu128", "0.22.1+cu128")
    assert '"Torch==2.7.1",  # the paper\'s release\r\n' in text
    assert all(comment in text for comment in ("# My application", "# no GPU at the time"))
    assert "\n" not in text.replace("\r\n", "")
    assert not any(b"s3cret" in path.read_bytes() for path in box.home.parent.rglob("*") if path.is_file())
    box.fix("--undo", "--yes")
    assert box.snapshot() == before


def edited(folder, text, *downloads, removals=()):
    file = folder / "pyproject.toml"
    file.write_bytes(text.encode())
    return Project(folder).edits(downloads, removals)[file]


def test_a_projects_other_systems_keep_what_they_had(tmp_path):
    text = """\ufeff[project]
name = "app"
dependencies = ["accelerate", "torch[opt]<2.7; sys_platform != 'darwin'", "torch==2.2.2; sys_platform == 'darwin'"]
[dependency-groups]
dev = [{include-group = "x"}, "triton>=3"]
[tool.uv.sources]
torch = [{index = "cpu", marker = "sys_platform == 'darwin'"}, {index = "cu124", marker = "sys_platform != 'darwin'"}]
"""
    source = Source("cu128", "https://mirror.test/cu128", "https://mirror.test/cu128/")
    torch, xformers = Download("torch", "torch==2.9.1+cu128", source), Download("xformers", "xformers===0.0.33")
    new = edited(tmp_path, text, torch, xformers, removals=["triton"])
    document, here = tomlkit.parse(new.removeprefix("\ufeff")).unwrap(), f"sys_platform == '{sys.platform}'"
    elsewhere = here.replace("==", "!=")
    assert new.startswith("\ufeff")
    assert document["project"]["dependencies"][1:] == [
        "torch[opt]==2.9.1; sys_platform != 'darwin'",
        "torch==2.2.2; sys_platform == 'darwin'",
        f"xformers==0.0.33; {here}",
    ]
    assert document["dependency-groups"]["dev"][1] == f"triton>=3; {elsewhere}"
    assert [entry["marker"] for entry in document["tool"]["uv"]["sources"]["torch"]] == [
        "sys_platform == 'darwin'",
        f"(sys_platform != 'darwin') and {elsewhere}",
        here,
    ]
    assert document["tool"]["uv"]["index"] == [
        {"name": "pytorch-cu128", "url": source.url, "explicit": True, "format": "flat"}
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            '[project]\ndependencies = ["torch"]\n[tool.uv.sources]\ntorch = [{index = "a", extra = "cpu"}]',
            "by an extra",
        ),
        ("[project", "cannot be read"),
    ],
)
def test_a_project_that_cannot_be_edited_says_why(tmp_path, text, words):
    with pytest.raises(FixError, match=words):
        edited(tmp_path, text, Download("torch", "torch===2.9.1"))


@pytest.mark.skipif(not WINDOWS, reason="needs Windows")
def test_an_embedded_python_is_fixed(tmp_path_factory, pip):
    box = Installation(tmp_path_factory.mktemp("f"), pip=pip, env={"UV": None})
    library = {"torch/lib/c10.dll": Path(sys.base_prefix, "vcruntime140_1.dll").read_bytes()}
    box.install(*wheels.stack(box.old, "2.6.0+cpu", files=library))
    wheels.torch(box.folder / "mirror" / "cu128", "2.7.1+cu128", files=library)
    wheels.triton(box.index, "3.3.1.post19")
    before, fix = box.snapshot(), ("--yes", "--torch-index", box.folder / "mirror")
    assert "Copy include and libs" in box.fix(*fix)
    assert box.versions() == {"torch": "2.7.1+cu128", "triton-windows": "3.3.1.post19"}
    box.fix("--undo", "--yes")
    assert box.snapshot() == before


@linux_only
def test_an_externally_managed_python_keeps_its_packages(tmp_path, pip):
    box = Installation(tmp_path, pip=pip)
    box.install(*wheels.stack(box.old, "2.8.0+cpu"))
    wheels.stack(box.index, "2.8.0+cu128")
    (box.site.parent / "EXTERNALLY-MANAGED").write_text("[externally-managed]\n")
    before = box.snapshot()
    assert "stay untouched, since this Python is externally managed" in box.fix("--yes")
    assert box.succeed(box.python, "-c", "import torch; print(torch.__version__)").strip() == "2.8.0+cu128"
    assert box.snapshot().items() >= before.items()


@linux_only
def test_a_python_that_the_user_may_not_write_to_is_left_alone(monkeypatch):
    monkeypatch.setattr("os.access", lambda *arguments: False)  # root, as which tests may run, is denied nothing
    assert "may not write" in this_environment().refusal


@linux_only
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_conda_replaces_what_conda_installed(tmp_path):
    box, python = Installation(tmp_path), "py{}{}".format(*sys.version_info)
    pytorch = functools.partial(wheels.conda_pytorch, box)
    channel = box.folder / "channel"
    packages = [
        pytorch("2.8.0+cpu", "cpu"),
        pytorch("2.8.0+cu126", "cuda126"),
        pytorch("2.8.0+cu129", "cuda129", depends=["libcublas"]),
        ("libcublas", "12.9", "0", {"lib/libcublas.so.12": ""}, {}),
        ("cpuonly", "2.0", "0", {}, {"depends": ["pytorch * cpu*"]}),
    ]
    wheels.write_conda_channel(channel, packages)
    (box.home / "conda-meta").mkdir()
    (box.home / "conda-meta" / "history").touch()
    box.env |= {"MAMBA_ROOT_PREFIX": box.folder / "mamba", "MAMBA_NO_RC": "true", "CONDA_CHANNELS": channel.as_uri()}
    box.env |= {"MAMBA_EXE": shutil.which("micromamba"), "HOME": box.folder}
    box.succeed("micromamba", "install", "--yes", "--prefix", box.home, "cpuonly")
    before = box.snapshot()
    steps = box.fix("--yes", "--json")["steps"]
    assert [(step["action"], step["package"]) for step in steps] == [("uninstall", "cpuonly"), ("install", "torch")]
    listings = {path.stem for path in box.home.glob("conda-meta/*.json")}
    assert listings == {f"pytorch-2.8.0-cuda129_{python}_0", "libcublas-12.9-0"}
    box.fix("--undo", "--yes")
    assert box.snapshot() == before
