"""An extension's wheel from an index that the user names, or from its own source; and a missing toolkit."""

import shutil
from pathlib import Path

import pytest

from gpuguard._compat.toolkits import Release
from gpuguard._fix.extensions import _fit
from gpuguard._machine.fatbins import read_targets
from tests.extensions.toolkit import nvcc_wheels
from tests.fix import wheels
from tests.fix.sample_extension import backend
from tests.fix.support import UV, linux_only, serving
from tests.support.overlays import overlay

TORCH = "2.9.1+cu130"
pytestmark = linux_only


def cards_of(box):
    return " ".join(map(str, read_targets(box.site / "sample" / "kernels.so")))


@pytest.fixture
def toolkit(tmp_path):
    home = tmp_path / "toolkit"
    for part in (nvcc_wheels(), overlay("nvidia-cuda-runtime==13.2.86")):
        shutil.copytree(
            part / "nvidia" / "cu13", home, copy_function=lambda a, b: Path(b).hardlink_to(a), dirs_exist_ok=True
        )
    return home


@pytest.fixture
def box(sandbox, toolkit):
    """The extension was installed from its folder, for another card."""
    box = sandbox()
    box.install(*wheels.stack(box.old, TORCH))
    source = shutil.copytree(Path(backend.__file__).parent, box.folder / "source", ignore=shutil.ignore_patterns("__*"))
    (source / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    box.env |= {"CUDA_HOME": toolkit, "TORCH_CUDA_ARCH_LIST": "8.6"}
    box.succeed(UV, "pip", "install", "--python", box.python, "--no-build-isolation", "--no-deps", source)
    return box


@pytest.mark.thorough
def test_an_extension_is_rebuilt_from_its_own_source_and_that_is_undone(box):
    backend.wheel(box.index, "9.0", b"a stranger's")
    before, source = box.snapshot(), {path: path.read_bytes() for path in (box.folder / "source").glob("*.*")}
    assert "gpuguard fix --build sample" in box.fix("--yes", status=1)
    assert "Fixed." in box.fix("--yes", "--build", "Sample")
    assert (cards_of(box), box.versions()["sample"]) == ("sm_120", "1.0")
    assert {path: path.read_bytes() for path in (box.folder / "source").glob("*.*")} == source
    assert (box.folder / "source").as_uri() in box.fix("--dry-run", "--build", "sample")  # it still knows its source
    box.fix("--undo", "--yes")
    assert box.snapshot() == before

    (box.site / "sample-1.0.dist-info" / "direct_url.json").unlink()
    assert "does not say where its source is" in box.fix("--yes", "--build", "sample", status=1)
    assert "absent is not installed" in box.fix("--yes", "--build", "absent", status=1)


@pytest.mark.thorough
def test_a_prebuilt_wheel_is_taken_only_when_asked_for_and_only_if_it_fits(box, toolkit, tmp_path):
    index, before = tmp_path / "prebuilt", box.snapshot()
    fitting, unfit = (backend.compile_for(arch, toolkit / "bin" / "nvcc", tmp_path) for arch in (120, 86))
    backend.wheel(index, "2.0+cu.13.0.torch.2.10", fitting)
    wheels.write_index(index)
    with serving(index, "user:a-long-secret") as server:
        asking = ("--yes", "--extension-index", f"http://user:a-long-secret@{server.address}")
        assert "has no wheel of sample for torch 2.9.1" in box.fix(*asking, status=1)
        backend.wheel(index, "1.1+pt29cu130", unfit)
        wheels.write_index(index)
        assert "The doctor still finds extension-lacks-gpu-arch" in box.fix(*asking, status=1)
        assert box.snapshot() == before
        backend.wheel(index, "1.2+pt29cu130", fitting)
        wheels.write_index(index)
        said = box.fix(*asking)
    assert ("Fixed." in said, "a-long-secret" in said, cards_of(box)) == (True, False, "sm_120")


@pytest.mark.parametrize(
    ("version", "fits"),
    [
        *(("2.2.0+cu.12.8.torch.2.10", True), ("2.1.2+pt210cu126", True), ("2.8.3+cu12torch2.10cxx11abiTRUE", True)),
        *(("0.7.8+pt2.10.0cu128", True), ("2.2.0", True), ("2.1.2+pt21cu121", False), ("2.1.2+pt210cpu", False)),
        *(("2.2.0+cu.13.0.torch.2.10", False), ("no version", False)),
    ],
)
def test_a_version_names_the_stack_that_it_is_for(version, fits):
    assert bool(_fit(version, "2.10.0+cu128", Release(12, 8))) is fits


@pytest.mark.thorough
def test_a_missing_toolkit_of_cuda_12_comes_from_conda_forge(sandbox):
    box = sandbox()
    builder = wheels.write_wheel(box.old, "deepspeed", "0.18.0", {"deepspeed/__init__.py": ""}, ["torch"])
    box.install(*wheels.stack(box.old, "2.9.1+cu128"), builder)
    program = box.folder / "micromamba"
    program.touch()
    plan = box.fix("--dry-run", "--json", CUDA_HOME="/nonexistent", MAMBA_EXE=program)
    assert [(step["package"], step["version"]) for step in plan["steps"]] == [("conda-forge-nvcc", "12.8")]
