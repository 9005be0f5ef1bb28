"""What gpuguard believes of Triton, held against one published wheel of each minor series."""

import sys

import pytest

from gpuguard._compat.triton_gpus import ABORTING, FIRST_PROVEN, is_proven, parse_version
from gpuguard._machine.triton_children import compile_in_child
from tests.support import overlays

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux builds")

PLAIN, BLACKWELL = "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"
# The newest card of each, and the variable that names its ptxas there.
WHEELS = {
    "3.1.0": (90, PLAIN),
    "3.2.0": (90, PLAIN),
    "3.3.1": (120, "TRITON_PTXAS-BLACKWELL_PATH"),
    "3.4.0": (120, PLAIN),
    "3.5.0": (120, PLAIN),
    "3.6.0": (120, BLACKWELL),
    "3.7.1": (120, BLACKWELL),
    "3.8.0": (120, BLACKWELL),
    "3.9.0": (90, BLACKWELL),
}


def wheel(version):
    return overlays.overlay(f"triton=={version}")


def bundled(version, name="ptxas"):
    return str(wheel(version) / "triton/backends/nvidia/bin" / name)


@pytest.mark.parametrize("version", WHEELS)
def test_tritons_answers_are_what_it_then_does(machine, version):
    arch, variable = WHEELS[version]
    outcome = machine(overlays=[wheel(version)]).run("ahead_of_time:compare_answers_with_a_compile", arch)
    assert outcome.value == variable
    assert outcome.is_silent


@pytest.mark.parametrize("arch", FIRST_PROVEN)
def test_the_first_release_that_is_called_proven_compiles_for_the_card(arch):
    version = next(version for version in WHEELS if is_proven(version, arch))
    assert parse_version(version)[:2] == FIRST_PROVEN[arch]
    assert compile_in_child(wheel(version) / "triton", arch, {"ptx_version": 94 if arch == 107 else 90}).has_passed


def test_the_releases_that_are_said_to_abort_are_not_proven():
    assert not any(is_proven(".".join(map(str, version)), arch) for arch, version in ABORTING.items())
    assert [is_proven("3.5.1+git1234", 103), is_proven("3.10.0", 120), is_proven("3.9.0", 130)] == [True, True, None]


def test_a_triton_that_takes_its_ptxas_from_the_path_is_healthy(machine, tmp_path):
    """As conda-forge's is built: it bundles none."""
    backend = "triton/backends/nvidia/compiler.py"
    source = (wheel("3.1.0") / backend).read_text()
    changed = source.replace('os.path.join(os.path.dirname(__file__), "bin", binary)', 'shutil.which(binary) or ""')
    assert changed != source
    (tmp_path / "compiler.py").write_text(f"import shutil\n{changed}")
    replacements = {backend: tmp_path / "compiler.py", "triton/backends/nvidia/bin/ptxas": None}
    conda = overlays.altered(wheel("3.1.0"), tmp_path / "conda", replacements)
    computer = machine(gpu="rtx4090", overlays=[conda])
    script = "import gpuguard; print([d.code for d in gpuguard.check() if 'ptx' in d.code])"
    on_path = {"PATH": f"{overlays.ptxas('12.1').parent}:/usr/bin:/bin"}
    assert computer.python("-c", script, env=on_path).output.strip() == "[]"
    assert computer.python("-c", script, env={"PATH": "/usr/bin:/bin"}).output.strip() == "['ptxas-missing']"


def repairs_of(version, tmp_path):
    """The fault's code, and its case. For a Triton that miscounts, the right one is given the right PTX version."""
    (crashing := tmp_path / "crashing").write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && exec {bundled(version)} "$@"\nkill -SEGV $$\n'
    )
    crashing.chmod(0o755)
    old, middle, new = ({PLAIN: str(overlays.ptxas(cuda))} for cuda in ("12.1", "12.6", "12.8"))
    return {
        "3.1.0": [
            ("ptx-version-too-new", {"arch": 86, "broken": middle, "right": middle, "options": {"ptx_version": 85}})
        ],
        "3.2.0": [
            ("toolkit-newer-than-triton", {"arch": 86, "broken": new, "right": new, "options": {"ptx_version": 87}})
        ],
        "3.4.0": [
            ("ptxas-too-old-for-gpu", {"arch": 120, "broken": middle, "right": {}}),
            ("ptxas-failed", {"arch": 86, "broken": {PLAIN: str(crashing)}, "right": new, "by_driver": True}),
        ],
        "3.9.0": [
            ("driver-too-old", {"arch": 90, "broken": {}, "right": {BLACKWELL: bundled("3.9.0")}}),
            (
                "gpu-too-old-for-triton",
                {"arch": 70, "broken": {PLAIN: bundled("3.9.0", "ptxas-blackwell")}, "right": {}},
            ),
            ("ptxas-failed", {"arch": 86, "broken": old, "right": {}}),
        ],
    }[version]


@pytest.mark.parametrize("version", ["3.1.0", "3.2.0", "3.4.0", "3.9.0"])
def test_a_repair_gives_the_machine_code_of_a_right_toolchain(machine, tmp_path, version):
    codes, cases = zip(*repairs_of(version, tmp_path), strict=True)
    computer = machine(gpu="v100 rtx3060 h100 rtx5080", driver="570.26", overlays=[wheel(version)])
    outcome = computer.run("ahead_of_time:compare_with_a_right_toolchain", cases)
    assert outcome.value == [[code, True] for code in codes]


def test_a_missing_ptxas_is_replaced_by_one_that_gives_the_same_machine_code(machine, tmp_path):
    without = overlays.altered(wheel("3.4.0"), tmp_path / "without", {"triton/backends/nvidia/bin/ptxas": None})
    computer = machine(overlays=[without], env={"CUDA_HOME": overlays.ptxas("12.8").parents[1]})
    case = {"arch": 89, "broken": {}, "right": {PLAIN: str(overlays.ptxas("12.8"))}}
    assert computer.run("ahead_of_time:compare_with_a_right_toolchain", [case]).value == [["ptxas-missing", True]]


def test_where_a_step_of_ours_fails_triton_does_what_it_would_have_done(machine):
    env = {"_GPUGUARD_RAISE_OWN_BUGS": None, "NEWER_PTXAS": overlays.ptxas("12.8")}
    outcome = machine(overlays=[wheel("3.2.0")], env=env).run("ahead_of_time:with_each_own_step_failing", 86)
    compiled, refused = ["sum_row", ["guard-error"]], ["Triton only support CUDA 10.0 or higher", ["guard-error"]]
    repaired = ["sum_row", ["guard-error", "toolkit-newer-than-triton"]]
    assert outcome.value == {
        "check_for_abort": ["multiply", ["guard-error"]],
        **dict.fromkeys(["ask", "chosen_ptxas", "find_mismatch"], compiled),
        **dict.fromkeys(["list_routes", "_retarget", "is_avoided_by"], refused),
        **dict.fromkeys(["with_exact_fix", "remember_repair"], repaired),
    }
    assert "ZeroDivisionError: injected" in outcome.output
