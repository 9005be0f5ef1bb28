"""What `gpuguard fix` chooses, and where it takes it from."""

import re

import pytest

from gpuguard._compat.builds import published
from gpuguard._fix.conflicts import colliding_wheels, pinning_files
from gpuguard._fix.environment import Package
from gpuguard._fix.output import CannotChange
from tests.companions.sites import write
from tests.fix import wheels
from tests.fix.support import P40, RTX_4090, UV, linux_only, serving
from tests.fix.wheels import TRITON, write_index, write_wheel


def installs(document):
    return {step["package"]: step["version"] for step in document["steps"] if step["action"] == "install"}


@linux_only
def test_a_new_card_gets_the_nearest_whole_stack_and_can_go_back(sandbox):
    box = sandbox()
    box.install(*wheels.stack(box.old, "2.6.0+cu124", "torchvision", "xformers"))
    for build in ("2.7.1+cu128", "2.9.1+cu128", "2.10.0+cu128"):
        wheels.stack(box.index, build, "torchvision", "xformers")
    before = box.snapshot()

    plan = box.fix("--dry-run", "--json")
    wanted = {"torch": "2.9.1+cu128", "torchvision": "0.24.1+cu128", "xformers": "0.0.33.post2"}
    assert (plan["schema"], plan["changed"]) == (1, False)
    assert installs(plan).items() >= wanted.items()
    assert "no terminal" in box.fix(status=1)
    assert box.snapshot() == before
    assert not (box.home / ".gpuguard-fix").exists()

    output = box.fix("--yes")
    assert "+ torch==2.9.1+cu128" in output  # uv's own progress
    assert "xformers_attention: right values on cuda" in output
    assert box.versions().items() >= wanted.items()
    assert box.versions()[TRITON].startswith("3.5")
    fixed = box.snapshot()
    assert "nothing to fix" in box.fix()
    assert box.snapshot() == fixed

    box.fix("--undo", "--yes")
    assert (box.snapshot(), box.records()) == (before, [])


@linux_only
def test_pip_takes_the_plain_build_that_fits_and_not_a_cpu_build_beside_it(sandbox, pip):
    box = sandbox(P40, pip=pip)
    box.install(*wheels.stack(box.old, "2.13.0+cpu"))
    for build, is_plain in (("2.13.0+cu130", True), ("2.8.0+cu128", True), ("2.7.1+cu126", True), ("2.7.1+cpu", False)):
        wheels.stack(box.index, build, is_plain=is_plain)
    before = box.snapshot()
    output = box.fix("--yes")
    assert box.versions()["torch"] == "2.7.1"
    assert "with pip" in output
    assert "This remains:\n[gpuguard] gpu-too-old-for-triton" in output
    box.fix("--undo", "--yes")
    assert box.snapshot() == before


@linux_only
def test_only_the_stale_companion_changes_and_only_to_a_wheel(sandbox):
    box = sandbox(RTX_4090)
    box.install(*wheels.stack(box.old, "2.8.0+cu128", is_plain=True))
    box.install("--no-deps", wheels.companion(box.old, "xformers", "2.6.0+cu124", is_plain=True))
    (box.index / "xformers").mkdir()
    (box.index / "xformers" / "index.html").write_text('<a href="x/xformers-0.0.32.post2.tar.gz">source</a>')
    before = box.versions()
    assert "No xformers is found that works beside torch 2.8.0+cu128" in box.fix("--yes", status=1)
    wheels.stack(box.index, "2.6.0+cu124", is_plain=True)
    wheels.companion(box.index, "xformers", "2.8.0+cu128", is_plain=True)
    box.fix("--yes")
    assert box.versions() == before | {"xformers": "0.0.32.post2"}


@linux_only
def test_what_will_break_is_said_and_other_packages_keep_their_ranges(sandbox):
    box = sandbox()
    native = {"flash_attn_2_cuda.cpython-311-x86_64-linux-gnu.so": wheels.LIBRARY + b"libc10.so"}
    others = [
        write_wheel(box.old, "flash-attn", "2.7.4", native, ["torch"]),
        write_wheel(box.old, "server", "1.0", {}, ["torch==2.6.0", "sympy<2"]),
        write_wheel(box.old, "sympy", "1.0", {}),
    ]
    box.install(*wheels.stack(box.old, "2.6.0+cu124"), *others)
    wheels.stack(box.index, "2.7.1+cu128", requires=["sympy>=1.5"])
    for version in ("1.5", "2.0"):
        write_wheel(box.index, "sympy", version, {})
    flash, server = box.fix("--yes", "--json")["warnings"]
    assert flash.startswith("flash-attn is compiled for another torch")
    assert server.startswith("server requires torch==2.6.0")
    assert box.versions().items() >= {"sympy": "1.5", "flash-attn": "2.7.4"}.items()


@linux_only
def test_cuda_libraries_that_share_a_folder_do_not_stay_mixed(sandbox):
    box = sandbox(P40)
    wheels.stack(box.old, "2.13.0+cu126")
    box.install("nvidia-cudnn-cu12")  # left by an earlier torch, and then overwritten
    box.install(*wheels.stack(box.old, "2.13.0+cu130", is_plain=True))
    wheels.stack(box.index, "2.13.0+cu126")
    before = box.snapshot()
    box.fix("--yes")
    assert (box.site / "nvidia/cudnn/lib/libcudnn.so.9").read_text() == "12 2.13.0"
    assert "nvidia-cudnn-cu13" not in box.versions()
    box.fix("--undo", "--yes")
    assert box.snapshot() == before


@linux_only
def test_a_damaged_triton_is_installed_again(sandbox):
    box = sandbox(RTX_4090)
    box.install(*wheels.stack(box.old, "2.8.0+cu128"))
    wheels.stack(box.index, "2.8.0+cu128")
    (box.site / "triton/_C/libtriton.so").unlink()
    assert "in the place of" not in box.fix("--dry-run")
    assert list(installs(box.fix("--yes", "--json"))) == [TRITON]
    assert (box.site / "triton/_C/libtriton.so").exists()


@linux_only
@pytest.mark.parametrize("layout", ["index", "flat", "one folder"])
def test_a_mirror_of_pytorchs_index_serves_what_the_configured_index_lacks(sandbox, layout):
    box = sandbox()
    box.install(*wheels.stack(box.old, "2.9.1+cpu", "torchvision"))
    mirror = box.folder / "my mirror"
    folder = mirror if layout == "one folder" else mirror / "cu128"
    wheels.stack(folder, "2.9.1+cu128", "torchvision")
    if layout == "index":
        write_index(folder)
    wheels.companion(box.index, "torchvision", "2.9.1+cu128", is_plain=True)
    steps = box.fix("--yes", "--json", "--torch-index", mirror)["steps"]
    assert [step["source"] for step in steps] == [folder.as_uri(), "the configured index"]
    assert box.versions().items() >= {"torch": "2.9.1+cu128", "torchvision": "0.24.1"}.items()


@pytest.mark.parametrize("manager", ["pip", pytest.param("uv", marks=linux_only)])
def test_credentials_reach_the_index_and_neither_the_output_nor_the_record(sandbox, pip, manager):
    box = sandbox(pip=pip if manager == "pip" else None)
    box.install(*wheels.stack(box.old, "2.9.1+cpu"))
    private = box.folder / "private"
    for folder in (private / "whl" / "cu128", private / "simple"):
        wheels.stack(folder, "2.9.1+cu128")
    next((private / "simple").glob("torch-*")).unlink()
    write_index(private / "whl" / "cu128")
    write_index(private / "simple")
    with serving(private, "ada:s3cret/word") as server:
        url = f"http://ada:s3cret%2Fword@{server.address}"
        box.env = dict.fromkeys(("PIP_INDEX_URL", "UV_DEFAULT_INDEX"), f"{url}/simple")
        done = box.call(*box.command("--yes", "--json", "--torch-index", f"{url}/whl"))
    assert (done.returncode, box.versions()["torch"]) == (0, "2.9.1+cu128"), done.stderr
    assert f"http://****@{server.address}/whl/cu128" in done.stdout
    assert "s3cret" not in done.stdout + done.stderr
    assert not any(b"s3cret" in path.read_bytes() for path in box.home.rglob("*") if path.is_file())


@linux_only
def test_an_index_that_does_not_answer_is_named_and_the_other_is_used(sandbox):
    box = sandbox()
    box.install(*wheels.stack(box.old, "2.7.1+cpu"))
    wheels.stack(box.index, "2.8.0+cu128", is_plain=True)
    with serving(box.folder, "ada:other") as server:
        plan = box.fix("--dry-run", "--json", "--torch-index", f"http://ada:s3cret@{server.address}")
    assert installs(plan) == {"torch": "2.8.0"}
    assert plan["warnings"][0].startswith("PyTorch's index did not answer")
    assert "s3cret" not in str(plan)


@linux_only
def test_a_torch_that_runs_stays_while_an_index_that_might_save_it_does_not_answer(sandbox):
    box = sandbox(RTX_4090)
    box.install(*wheels.stack(box.old, "2.13.0+cu130", is_plain=True))
    box.install("--no-deps", wheels.companion(box.old, "xformers", "2.6.0+cu124", is_plain=True))
    wheels.stack(box.index, "2.8.0+cu128", "xformers", is_plain=True)
    with serving(box.folder, "ada:other") as server:
        output = box.fix("--yes", "--torch-index", f"http://{server.address}", status=1)
    assert "PyTorch's index did not answer" in output
    assert box.versions()["torch"] == "2.13.0"
    plan = box.fix("--dry-run")
    assert "torch goes back from 2.13.0+cu130 to 2.8.0+cu128." in plan
    assert re.search(r"Passed over:\n(  .*\n)*  torch 2\.\d+\.\d\+cu.*: No index offers it", plan), plan


@linux_only
def test_pip_installs_here_whatever_its_settings_say_and_another_frameworks_libraries_stay(sandbox, pip):
    box = sandbox(pip=pip)
    theirs = {"nvidia-cudnn-cu11": "cudnn/lib/libcudnn.so.8", "nvidia-nvjpeg-cu11": "nvjpeg/lib/libnvjpeg.so.11"}
    theirs |= {"nvidia-nvjpeg-cu12": "nvjpeg/lib/libnvjpeg.so.12"}
    for name, library in theirs.items():
        write_wheel(box.old, name, "1.0", {f"nvidia/{library}": name})
    box.install(*wheels.stack(box.old, "2.6.0+cu124"), write_wheel(box.old, "ocr", "1.0", {}, list(theirs)))
    (box.site / "._triton-3.2.0.dist-info").touch()  # as macOS leaves them on a shared disk
    wheels.stack(box.index, "2.7.1+cu128")
    elsewhere = box.folder / "elsewhere"
    write(box.folder, {"pip.conf": f"[install]\nindex-url = {box.index.as_uri()}\nprefix = {elsewhere}\n"})
    box.fix("--yes", PIP_TARGET=elsewhere, PIP_CONFIG_FILE=box.folder / "pip.conf", PIP_INDEX_URL=None)
    assert (box.versions()["torch"], elsewhere.exists()) == ("2.7.1+cu128", False)
    assert {name: (box.site / "nvidia" / path).read_text() for name, path in theirs.items()} == {n: n for n in theirs}


@linux_only
def test_a_uv_project_for_older_pythons_too_can_still_be_locked(sandbox):
    box = sandbox()
    for build, python in (("2.6.0+cu124", "3.9"), ("2.9.1+cu128", "3.10")):
        files, requires = wheels.torch_files(build), [f"triton=={wheels.release_of(build).triton}"]
        wheels.triton(box.index, wheels.release_of(build).triton)
        write_wheel(box.index, "torch", build.partition("+")[0], files, requires, python=f">={python}")
    write_index(box.index)
    text = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = ["torch==2.6.0"]\n'
    (box.home.parent / "pyproject.toml").write_text(text)
    box.succeed(UV, "sync")
    box.fix("--yes")
    box.succeed(UV, "sync", "--locked")
    assert box.versions()["torch"] == "2.9.1"


def test_a_wheel_whose_library_the_new_torch_overwrites_goes_or_its_user_is_named(tmp_path):
    def package(name, library="", requires=""):
        files = {"RECORD": f"{library},,", "METADATA": f"Requires-Dist: {requires}"}
        return Package(name, "1", write(tmp_path / f"{name}-1.dist-info", files) / "RECORD", "pip")

    cudnn, cublas = package("nvidia-cudnn-cu11", "libcudnn.so.9"), package("nvidia-cublas-cu11", "libcublas.so.11")
    build = next(each for each in published("linux") if str(each) == "2.8.0+cu128")
    assert colliding_wheels(build, [cudnn, cublas]) == (["nvidia-cudnn-cu11", "nvidia-cudnn-cu12"], {})
    removals, losses = colliding_wheels(build, [cudnn, cublas, package("ocr", requires=cudnn.name)])
    assert (removals, list(losses)) == (["nvidia-cudnn-cu12"], ["ocr"])


def test_a_list_that_pins_the_old_torch_is_named_and_one_with_hashes_is_not_defied(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"requirements.txt": "torchvision==0.21.0\ntorch>=2.6  # any\n"}))
    assert list(pinning_files("2.8.0+cu128", tmp_path / ".venv")) == []
    write(tmp_path, {"requirements.txt": "torch==2.6.0\n"})
    assert "takes this fix back" in next(pinning_files("2.8.0+cu128", tmp_path / ".venv"))
    write(tmp_path, {"requirements.txt": "torch==2.6.0 \\\n    --hash=sha256:00\n"})
    with pytest.raises(CannotChange, match="by its hash"):
        list(pinning_files("2.8.0+cu128", tmp_path / ".venv"))
