"""What a release has moved is seen: by the lanes, in the doctor and at DEBUG."""

import importlib.util
import json
import os
import re
import shutil
from pathlib import Path

import pytest
from packaging.version import Version

from gpuguard._core.patches import Patches
from gpuguard._machine.packages import installed_version

LISTS = Path(__file__).with_name("patched")


@pytest.mark.stack
def test_the_lane_patches_what_its_list_says(machine):
    """A release that has no list is held to the newest one's. UPDATE_PATCHED=1 rewrites the list."""
    outcome = machine(gpu="rtx3060").run("wrappers:patch_everything")
    assert not outcome.value["restating a signature"]
    assert outcome.is_silent
    own = LISTS / f"{'.'.join(installed_version('torch').split('.')[:2])}.txt"
    if os.environ.get("UPDATE_PATCHED"):
        own.write_text("".join(f"{line}\n" for line in outcome.value["patched"]))
    listed = own if own.exists() else max(LISTS.glob("*.txt"), key=lambda file: Version(file.stem))
    assert outcome.value["patched"] == listed.read_text().splitlines()


def test_a_patch_sets_no_name_that_has_gone():
    class Library:
        pass

    with pytest.raises(AttributeError, match="launch"):
        Patches().set(Library, "launch", print)
    assert not hasattr(Library, "launch")


def later_release(library, target):
    """A mirror of the lane's package, made of links, for a test to change."""
    source = Path(importlib.util.find_spec(library).origin).parent
    shutil.copytree(source, target / library, copy_function=os.symlink, ignore=shutil.ignore_patterns("__pycache__"))
    return target / library


def moved_in(doctors_output):
    report = json.loads(doctors_output[doctors_output.index("{") :])
    return [each["evidence"] for each in report["diagnoses"] if each["code"] == "patch-target-moved"]


def test_a_moved_module_is_named_in_the_doctor_and_at_debug(machine, tmp_path):
    utilities = later_release("diffusers", tmp_path) / "models"
    (utilities / "attention_dispatch.py").rename(utilities / "attention_backends.py")
    later, words = machine(overlays=[tmp_path]), "diffusers 0.35.2 has no module diffusers.models.attention_dispatch"
    found = moved_in(later.python("-m", "gpuguard", "doctor", "--json", check=False).output)
    assert found == [{"site": site, "found": words} for site in ("flash_attn", "sageattention")]

    logs = "import logging; logging.basicConfig(); logging.getLogger('gpuguard').setLevel('DEBUG')"
    output = later.python("-c", f"import gpuguard; {logs}; import diffusers").output
    assert re.findall("its target has moved, for (.*)", output) == [words] * 2


@pytest.mark.thorough
def test_a_moved_name_is_found_by_the_doctors_probes(machine, tmp_path):
    file = later_release("xformers", tmp_path) / "ops" / "fmha" / "__init__.py"
    source = file.read_text()
    file.unlink()
    file.write_text(source.replace("_memory_efficient_attention_backward", "_attention_backward"))
    later = machine(gpu="rtx3060", overlays=[tmp_path], env={"_GPUGUARD_RAISE_OWN_BUGS": ""})
    (found,) = moved_in(later.python("-m", "gpuguard", "doctor", "--json", "--probe", "xformers", check=False).output)
    assert found["site"] == "xformers"
    assert "_memory_efficient_attention_backward" in found["found"]
