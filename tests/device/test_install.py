"""The choice of a build, and the commands that install it."""

import re
import shlex
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement

from gpuguard._compat.architectures import parse_targets
from gpuguard._compat.builds import published, release_of, releases
from gpuguard._compat.companions import STACK, companion_install
from gpuguard._compat.install import Extension, InstallConstraints, Pin, Request
from gpuguard._compat.planner import best_plan, choose_build
from gpuguard._compat.toolkits import Release, first_toolkit, last_toolkit
from gpuguard._diagnosis.checks.torch_cuda import check_torch
from gpuguard._diagnosis.checks.torch_fixes import install_steps, planned
from gpuguard._diagnosis.commands import Shell
from gpuguard._machine.gpus import Driver
from gpuguard._machine.manager import Manager
from gpuguard._machine.packages import package_folder, required_versions
from gpuguard._machine.torch_build import TorchBuild, read_build
from tests.device.machines import CPU_TORCH, OLD_DRIVER, TORCH_2_6, TORCH_2_8, linux, windows

INDEX = "--index-url https://download.pytorch.org/whl"


def constraints(torch, *archs, driver=(13, 2), platform="linux", python=(3, 12), **more):
    return InstallConstraints(archs, Release(*driver), platform, Release(*python), torch, **more)


def steps(*arguments, **options):
    return Shell("posix").fix(*install_steps(constraints(*arguments, **options), Shell("posix")))


@pytest.mark.parametrize(
    ("now", "build"),
    [
        (constraints("2.8.0+cpu", 61, driver=(12, 4), platform="windows"), "2.8.0+cu126"),
        (constraints("2.8.0+cu128", 61), "2.8.0+cu126"),
        (constraints("2.16.0+cu132", 61), "2.14.1+cu126"),
        (constraints("2.16.0+cu132", 86, driver=(12, 4)), "2.14.1+cu126"),
        (constraints("2.16.0+cu132", 120, driver=(12, 8)), "2.11.0+cu128"),
        (constraints("2.6.0+cu124", 120), "2.7.1+cu128"),
        (constraints("2.7.0+cu126", 120), "2.7.0+cu128"),
        (constraints("2.9.0+cpu", 89), "2.9.0+cu128"),
        (constraints("2.9.0+cpu", 89, driver=(12, 6)), "2.9.0+cu126"),
        (constraints("2.9.0.dev20250801+cpu", 89), "2.9.1+cu128"),
        (constraints("2.8.0+cu128", 86, driver=(11, 4)), "2.7.1+cu118"),
        (constraints("2.8.0+cu128", 37, driver=(11, 4)), "2.7.1+cu118"),
        (constraints("1.13.1+cu117", 90, python=(3, 10)), "2.1.2+cu121"),
        (constraints("2.8.0+cpu", 61, 120, platform="windows"), "2.7.1+cu128"),
        (constraints("2.9.0+cpu", 90, platform="linux-aarch64"), "2.9.0+cu128"),
        (constraints("2.16.0+cpu", 90, platform="linux-aarch64"), "2.16.0+cu132"),
        (constraints("2.9.1+cpu", 121, platform="linux-aarch64"), "2.10.0+cu130"),
        (constraints("2.8.0+cpu", 103), "2.10.0+cu130"),
        (constraints("2.8.0+cpu", 103, platform="windows"), "2.8.0+cu129"),
        (constraints("2.1.2+cpu", 75, python=(3, 11)), "2.3.1+cu121"),
        (constraints(None, 89, python=(3, 10)), "2.14.1+cu130"),
        (constraints("2.15.0+cpu", 89, platform="windows"), "2.15.0+cu132"),
        (constraints("2.15.0+cpu", 89, platform="windows", companions={"triton-windows": "3.8.0"}), "2.14.1+cu130"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_choice(now, build):
    assert str(choose_build(now)) == build


def pin(owner, requirement):
    return Pin(owner, Requirement(requirement).name, Requirement(requirement).specifier)


def test_companions_follow_torch_to_the_nearest_stack_without_an_error():
    installed = {"torchvision": "0.21.0", "xformers": "0.0.29.post3", "triton-windows": "3.2.0"}
    installed |= {"bitsandbytes": "0.44.1"}
    text = steps("2.6.0+cu124", 120, platform="windows", companions=installed, pins=(pin("xformers", "torch==2.6.0"),))
    assert text.splitlines() == [
        f"python -m pip install torch==2.9.1+cu128 torchvision==0.24.1+cu128 {INDEX}/cu128",
        "python -m pip install --no-deps bitsandbytes==0.48.2",
        "python -m pip install --no-deps --force-reinstall xformers==0.0.33.post2",
        "python -m pip install 'triton-windows>=3.5,<3.6'",
    ]


def test_companions_that_still_fit_are_left_alone():
    installed = {"xformers": "0.0.32.post1", "triton-windows": "3.4.0.post20", "torchao": "0.13.0"}
    text = steps("2.8.0+cpu", 61, platform="windows", companions=installed, pins=(pin("xformers", "torch==2.8.0"),))
    assert text == f"python -m pip install torch==2.8.0+cu126 {INDEX}/cu126"


def test_other_packages_pins_are_kept_where_a_stack_allows_and_named_where_none_does():
    assert "torch==2.8.0+cu128" in steps("2.6.0+cu124", 120, pins=(pin("app", "torch!=2.7.*"),))
    text = steps("2.6.0+cu124", 120, pins=(pin("vllm", "torch==2.6.0"), pin("stale", "torch<2")))
    assert text.splitlines()[1:] == ["vllm requires torch==2.6.0, and may not work with 2.7.1+cu128."]


def test_a_compiled_extension_keeps_its_torch_or_is_named():
    assert "torch==2.8.0+cu128" in steps(
        "2.9.0+cpu", 89, extensions={"flash-attn": Extension(Release(2, 8), why_unloadable="a symbol")}
    )
    assert "flash-attn is compiled for another torch" in steps(
        "2.6.0+cu124", 120, extensions={"flash-attn": Extension()}
    )


@pytest.mark.parametrize(
    ("name", "torch", "platform", "arguments"),
    [
        ("torchvision", "2.8.0+cu128", "linux", f"--no-deps torchvision==0.23.0+cu128 {INDEX}/cu128"),
        ("torchvision", "2.8.0", "darwin-arm64", "--no-deps torchvision==0.23.0"),
        ("torchaudio", "2.16.0+cu132", "linux", "--no-deps torchaudio==2.11.1"),
        ("torchcodec", "2.11.0+cu128", "linux", f"--no-deps torchcodec==0.17.0+cpu {INDEX}/cpu"),
        ("xformers", "2.5.1+cu124", "linux", "--no-deps --force-reinstall xformers==0.0.29.post1"),
        ("xformers", "2.5.1+cu124", "windows", f"--no-deps --force-reinstall xformers==0.0.29.post1 {INDEX}/cu124"),
        ("xformers", "2.13.0+cu132", "linux", f"--no-deps --force-reinstall xformers==0.0.35 {INDEX}/cu130"),
        ("xformers", "2.6.0+cu118", "windows", None),
        ("xformers", "2.9.1+cu130", "linux-aarch64", None),
        ("torchvision", "2.6.0a0+ecf3bae40a.nv25.01", "linux", None),
        ("torchvision", "2.9.0.dev20250801+cu128", "linux", None),
    ],
)
def test_one_companion_for_a_torch(name, torch, platform, arguments):
    install = companion_install(name, torch, platform)
    assert (install and " ".join(install.arguments[1:])) == arguments


def test_torch_changes_for_a_companion_only_where_none_works_beside_it():
    def fix(torch, arch):
        now = constraints(torch, arch, companions={"xformers": "0.0.29.post3"}, torch_cuda=Release(12, 8))
        return Shell("posix").fix(*planned(Request(now, faulty=frozenset(["xformers"])), Shell("posix")))

    assert fix("2.8.0+cu128", 89) == "python -m pip install --no-deps --force-reinstall xformers==0.0.32.post2"
    assert re.search(r"torch==2\.9\.1\+cu128 .*\n.*xformers==0\.0\.33", fix("2.8.0+cu128", 120))
    assert not fix("2.8.0a0+5228986c39.nv25.06", 120)


def test_uv_environment_gets_uv():
    shell = Shell("posix", "/my env/python", Manager("uv"))
    command = shell.fix(*install_steps(constraints("2.8.0+cpu", 61), shell))
    assert shlex.split(command)[:6] == ["uv", "pip", "install", "--python", "/my env/python", "torch==2.8.0+cu126"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (steps("2.7.1+cu118", 120, driver=(11, 8)), r"driver to 525\.60\.13 or later\. Then:\n.*2\.7\.1\+cu128"),
        (
            steps("2.16.0+cu132", 61, python=(3, 15)),
            r"^No build of torch for Python 3\.15 .*\n.* Python 3\.14.*\n.*torch==2\.14\.1\+cu126",
        ),
        (steps("2.8.0+cu128", 61, 120), r"No one build .* sm_61, sm_120\. For sm_120:\n.*2\.8\.0\+cu128"),
        (steps("2.16.0+cu132", 140), r"^Which build runs on sm_140 .* is unknown"),
        (steps("2.19.0+cpu", 89), r"2\.19\.0\+cu132.*\n.*table ends.*\nWhere the index has no such build:\n.*2\.16\.0"),
        (steps("2.16.0+cpu", 89, companions={"torchaudio": "2.11.0"}), r"cu132\n.*torchaudio==2\.11\.1\n.*torchcodec"),
    ],
    ids=["driver", "python", "two cards", "future card", "future torch", "torchaudio"],
)
def test_where_no_build_simply_fits(text, words):
    assert re.search(words, text), text


def test_table_holds_only_what_was_published():
    last = {build.variant: build.release.torch for build in published("linux")}
    assert last == {
        "cu118": "2.7.1",
        "cu121": "2.5.1",
        "cu124": "2.6.0",
        "cu126": "2.14.1",
        "cu128": "2.11.0",
        "cu129": "2.13.0",
        "cu130": "2.14.1",
        "cu132": "2.16.0",
    }
    for build in (*published("linux"), *published("windows"), *published("linux-aarch64")):
        for target in build.targets:
            assert first_toolkit(target.arch) <= build.cuda <= (last_toolkit(target.arch) or build.cuda)


@pytest.mark.stack
@pytest.mark.skipif(package_folder("torch") is None, reason="needs torch")
def test_table_agrees_with_the_installed_wheel(tmp_path):
    folder = package_folder("torch")
    installed = read_build(folder)
    if not (folder / "lib" / "libtorch_cuda.so").exists():
        pytest.skip("not a CUDA build for Linux")
    (build,) = (build for build in published("linux") if str(build) == installed.version)
    assert (build.cuda, build.targets, build.variant) == (installed.cuda, installed.targets, build.release.default)
    assert build.release.triton in required_versions("torch", "triton")
    for name in ("version.py", "lib"):  # without its headers, the architectures come from its library
        (tmp_path / name).symlink_to(folder / name)
    assert read_build(tmp_path) == installed


@given(
    archs=st.lists(
        st.sampled_from([37, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121]), min_size=1, max_size=2
    ),
    driver=st.sampled_from([(11, 4), (12, 0), (12, 4), (12, 8), (13, 0), (13, 4)]),
    machine=st.sampled_from([linux, windows]),
    python=st.integers(10, 15),
    release=st.sampled_from(releases()),
    companions=st.sets(st.sampled_from(STACK[1:])),
)
def test_every_recommendation_passes_the_pre_checks(archs, driver, machine, python, release, companions):
    facts = {"driver": Driver("500", Release(*driver)), "python": (3, python)}
    torch = TorchBuild(f"{release.torch}+cpu", None)
    before = machine(*archs, torch=torch, companions=dict.fromkeys(companions, "0"), **facts)
    (diagnosis,) = check_torch(before)
    assert "--extra-index-url" not in diagnosis.fix
    build = choose_build(before.constraints)
    if build is None:
        assert not diagnosis.fix.startswith(before.shell.pip("install"))
        return
    assert diagnosis.fix.startswith(
        before.shell.fix(best_plan(Request(before.constraints, needs_torch=True)).installs[0])
    )
    assert f"torch=={build} " in diagnosis.fix
    after = machine(*archs, torch=TorchBuild(str(build), build.cuda, build.targets), **facts)
    assert check_torch(after) == []
    assert build.release.supports(Release(3, python))
    assert build.cuda.major <= driver[0]
    assert max(archs) < 100 or Release.parse(build.release.triton) >= (3, 3)
    assert choose_build(replace(before.constraints, torch=str(build))) == build  # following it ends the matter


def test_a_torch_newer_than_the_table_is_checked_by_its_contents():
    future = TorchBuild("2.30.0+cu150", Release(15, 0), parse_targets("sm_90 sm_140"))
    assert release_of(future.version) is None
    assert check_torch(linux(140, torch=future, driver=Driver("700", Release(15, 0)))) == []
    (diagnosis,) = check_torch(linux(140, torch=future))
    assert (diagnosis.code, diagnosis.fix.splitlines()) == (
        "driver-too-old",
        ["Update the NVIDIA driver to one for CUDA 15."],
    )


@pytest.mark.parametrize("arch", [61, 86, 89, 90])
def test_cards_that_run_a_relatives_code_raise_no_alarm(arch):
    assert check_torch(linux(arch, torch=TORCH_2_6, driver=OLD_DRIVER)) == []


def test_ptx_alone_is_unknown_unless_the_driver_cannot_compile_it():
    torch = replace(TORCH_2_8, targets=parse_targets("sm_90 compute_90"))
    severities = [check_torch(linux(120, torch=torch, **d))[0].severity for d in ({}, {"driver": OLD_DRIVER})]
    assert severities == ["warning", "error"]


def test_a_newer_driver_is_not_offered_where_it_would_not_help():
    torch = TorchBuild("2.16.0+cu132", Release(13, 2), parse_targets("sm_75 sm_120"))
    driver, architecture = check_torch(linux(61, torch=torch, driver=OLD_DRIVER))
    assert (driver.code, architecture.code) == ("driver-too-old", "torch-lacks-gpu-arch")
    assert "580" not in driver.fix
    assert "torch==2.14.1+cu126" in driver.fix


def test_no_card_or_another_makers_build_is_no_fault():
    assert check_torch(linux(torch=CPU_TORCH)) == []
    (diagnosis,) = check_torch(linux(86, torch=replace(CPU_TORCH, other_gpu="hip")))
    assert diagnosis.severity == "info"
