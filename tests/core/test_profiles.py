"""All that is known of a package lies in its folder, and agrees with what derives from it."""

import re

import pytest

from gpuguard._compat.companions import STACK
from gpuguard._diagnosis.catalogue import CAUSES
from gpuguard._packages import PROFILES
from gpuguard._side_stack import overlay
from tests.support.machine import ROOT

PACKAGE = ROOT / "gpuguard"
WITH_A_FOLDER = {each.folder.rpartition(".")[2]: each for each in PROFILES if each.folder}
MOST_EXCEPTIONS = 8

LIST, HOOK, SIDE_STACK = "_packages/__init__.py", "../_gpuguard_hook.py", "_side_stack/overlay.py"
RELEASES, SWITCHES = "_compat/data/builds.json", "_diagnosis/catalogue/applications.py"
CAUSES_OF = "_diagnosis/catalogue/"


def in_folder(folder, modules):
    return [f"_packages/{folder}/{module}.py" for module in modules.split()]


# The hook and the side stack run without gpuguard. Any other file is about two packages, or about a kind of them.
EXCEPTIONS = {
    "comfyui": (SWITCHES, f"{CAUSES_OF}cuda_runtime.py", "_packages/sageattention/library.py"),
    "vllm": (HOOK, SWITCHES, *in_folder("flashinfer", "__init__ guard")),
    "sglang": (SWITCHES,),
    "diffusers": (
        *(HOOK, SWITCHES, "_packages/torchao/causes.py"),
        *in_folder("flash_attn", "__init__ for_diffusers"),
        *in_folder("sageattention", "__init__ guard"),
    ),
    "transformers": (
        HOOK,
        SWITCHES,
        "_packages/torchao/causes.py",
        *in_folder("flash_attn", "__init__ for_transformers model_files"),
    ),
    "peft": (HOOK, "_packages/torchao/causes.py"),
    "lightning": (HOOK, "_core/process.py"),
    "deepspeed": (HOOK, f"{CAUSES_OF}nvcc.py"),
    "onnxruntime": (HOOK, f"{CAUSES_OF}extensions.py"),
    "groundingdino": (HOOK, f"{CAUSES_OF}unbuilt.py", f"{CAUSES_OF}places.py"),
    "mmcv": (HOOK, f"{CAUSES_OF}unbuilt.py"),
    "flashinfer": (HOOK, SWITCHES, f"{CAUSES_OF}attention.py", f"{CAUSES_OF}nvcc.py"),
    "ctranslate2": (HOOK, f"{CAUSES_OF}cuda_libraries.py", f"{CAUSES_OF}extensions.py"),
    "torchvision": (HOOK, SIDE_STACK, RELEASES),
    "torchaudio": (HOOK, SIDE_STACK, RELEASES, "_packages/torchcodec/causes.py"),
    "torchcodec": (HOOK, SIDE_STACK, *in_folder("torchaudio", "__init__ builds codec files guard")),
    "torchao": (HOOK, SIDE_STACK, "_packages/diffusers/files.py", "_packages/peft/files.py"),
    "bitsandbytes": (HOOK, SIDE_STACK, f"{CAUSES_OF}torch_build.py", f"{CAUSES_OF}triton_releases.py"),
    "xformers": (
        HOOK,
        SIDE_STACK,
        RELEASES,
        SWITCHES,
        f"{CAUSES_OF}attention.py",
        *in_folder("flash_attn", "__init__ hiding"),
    ),
    "flash_attn": (
        HOOK,
        SWITCHES,
        f"{CAUSES_OF}attention_packages.py",
        *in_folder("xformers", "causes flash_import package rules"),
    ),
    "sageattention": (HOOK, SWITCHES, f"{CAUSES_OF}attention.py", f"{CAUSES_OF}attention_packages.py"),
}


def files_naming(folder, profile):
    names = re.compile(
        "|".join(name.replace("-", "[-_]") for name in (folder, profile.name, *profile.other_names)), re.I
    )
    files = (ROOT / "_gpuguard_hook.py", *PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.json"))
    others = (file for file in files if not file.is_relative_to(PACKAGE / "_packages" / folder))
    naming = (file for file in others if names.search(file.read_text(encoding="utf-8")))
    return {file.relative_to(PACKAGE).as_posix() if file.is_relative_to(PACKAGE) else HOOK for file in naming}


@pytest.mark.parametrize(("folder", "profile"), WITH_A_FOLDER.items(), ids=WITH_A_FOLDER)
def test_a_package_is_named_only_in_its_own_folder(folder, profile):
    found = files_naming(folder, profile)
    assert found == {LIST, *EXCEPTIONS.get(folder, ())}
    assert len(found) <= MOST_EXCEPTIONS


def test_each_folder_is_listed_with_the_parts_that_it_has():
    folders = {path.parent.name: path.parent for path in PACKAGE.glob("_packages/*/__init__.py")}
    assert folders.keys() == WITH_A_FOLDER.keys()
    for name, profile in WITH_A_FOLDER.items():
        assert set(profile.parts) == {path.stem for path in folders[name].glob("*.py")} & {"builds", "files", "causes"}


def test_the_codes_of_a_profile_are_in_the_catalogue():
    for profile in PROFILES:
        topics = getattr(profile.part("causes"), "FIXES", {})
        assert {profile.misfit_code, profile.missing_code, *topics} - {"", "old glibc"} <= CAUSES.keys()


def test_a_side_stack_settles_before_any_package_of_the_stack():
    assert set(overlay._DECISIVE) == set(STACK) - {"triton-windows"}


def test_a_release_that_is_called_tested_is_one_that_the_tests_install():
    sources = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "noxfile.py", *ROOT.glob("tests/*/*.py")))
    pins = {f"{each.name}=={release}" for each in PROFILES for release in each.tested}
    assert [pin for pin in pins if f'"{pin}"' not in sources] == []
    lanes = re.findall(r'"([\w-]+)==[\w.]+"', noxfile := (ROOT / "noxfile.py").read_text(encoding="utf-8"))
    for name in set(lanes) & {each.name for each in WITH_A_FOLDER.values()}:
        assert set(re.findall(f'"({name}==[\\w.]+)"', noxfile)) <= pins
