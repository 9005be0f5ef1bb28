"""What a look-up finds and what an import raises, beside a torch that imports at once."""

import re
import shutil
import textwrap

import pytest

from tests.companions.sites import ALONE, extension, install, needs_linux, small_torch, write
from tests.support.overlays import overlay

pytestmark = needs_linux

NMS = "raise RuntimeError('operator torchvision::nms does not exist')"
# transformers 4 and diffusers keep their answers in globals; transformers 5 and peft, in caches.
LIBRARY = {
    "diffusers/utils/__init__.py": "",
    "diffusers/utils/import_utils.py": """
        import functools, importlib.util
        _torchvision_available = importlib.util.find_spec("torchvision") is not None
        is_torchao_available = functools.lru_cache(lambda: importlib.util.find_spec("torchao") is not None)
    """,
    "diffusers/images.py": "import torchvision",
    "diffusers/models.py": """
        from .utils import import_utils
        uses = []
        if import_utils._torchvision_available:
            from . import images
            uses.append("torchvision")
        if import_utils.is_torchao_available():
            import torchao.quantization
            uses.append("torchao")
    """,
}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return install(small_torch(tmp_path_factory.mktemp("template")), "diffusers", "0.35.2", LIBRARY)


@pytest.fixture
def site(template, tmp_path):
    return shutil.copytree(template, tmp_path / "site")


@pytest.fixture
def run(machine, site):
    here = machine(overlays=[site], env=ALONE)

    def run(script, first="", check=True, **env):
        start = f"{first}\nimport gpuguard, sys, diffusers\nfrom importlib.util import find_spec\n"
        return here.python("-c", start + textwrap.dedent(script), env=env, check=check)

    return run


def test_any_extension_built_for_another_torch_is_absent_and_is_tried_once(run, site, tmp_path):
    extension(site, "scans", before=f"open({str(tmp_path / 'imports')!r}, 'a').write('x')")
    for _ in range(2):
        outcome = run("assert find_spec('scans') is None and not {'scans', 'torch'} & {*sys.modules}")
        assert outcome.actions == {("extension-abi-mismatch", "fell-back")}
    assert "Install a wheel of scans for torch 2.5.1" in outcome.events[0]["fix"]
    assert (tmp_path / "imports").read_text() == "xx"  # in a fresh Python, and in a fork of the first job


def test_a_trial_is_repeated_after_an_install_and_not_after_a_job_has_written_a_file(run, site, tmp_path):
    counting = f"open({str(tmp_path / 'imports')!r}, 'a').write('x')"
    install(site, "torchvision", "0.19.0", {"torchvision/__init__.py": counting}, ["torch==2.4.0"])
    script = f"""
        import os, tempfile
        sys.path.append(tempfile.mkdtemp(dir="."))
        assert find_spec("torchvision")
        open(f"{site}/log{{os.getpid()}}.txt", "w").close()
    """
    assert all(run(script).is_silent for _ in range(3))
    assert (tmp_path / "imports").read_text() == "x"
    install(site, "pillow", "11.0")
    run(script)
    assert (tmp_path / "imports").read_text() == "xx"


@pytest.mark.parametrize("platform", ["linux", "one that cannot fork"])
@pytest.mark.parametrize(
    ("needs", "mend"),
    [
        ("import torch; torch.nms", "torch.nms = None"),
        ("import removed_module", "sys.modules['removed_module'] = type(sys)('removed_module')"),
    ],
)
def test_a_package_that_the_program_has_made_to_work_stays(run, site, platform, needs, mend):
    install(site, "torchvision", "0.19.0", {"torchvision/__init__.py": needs}, ["torch==2.4.0"])
    script = f"""
        import torch, helper
        from gpuguard._integrations.hiding import second_opinion
        second_opinion.CAN_FORK = {platform == "linux"}
        print(bool(find_spec("torchvision")))
    """
    write(site, {"helper.py": ""})
    assert run(script).output.endswith("False\n")
    write(site, {"helper.py": f"import sys, torch; {mend}"})
    mended = run(script)
    assert (mended.output, mended.events) == ("True\n", [])


def test_a_program_that_mends_a_package_only_under_some_variable_gets_the_answer_for_each_run(run, site):
    install(site, "torchvision", "0.19.0", {"torchvision/__init__.py": "import removed_module"}, ["torch==2.4.0"])
    script = """
        import os
        if os.environ["MEND"]:
            sys.modules["removed_module"] = sys
        print(bool(find_spec("torchvision")))
    """
    assert [run(script, MEND=mend).output.split()[-1] for mend in ("", "1", "")] == ["False", "True", "False"]


def test_a_broken_package_is_not_tried_again_because_the_job_generates_a_module(run, site, tmp_path):
    """torch.distributed does so at its import."""
    extension(site, "scans", before=f"open({str(tmp_path / 'imports')!r}, 'a').write('x')")
    script = """
        import tempfile
        sys.path.append(tempfile.mkdtemp(dir="."))
        open(f"{sys.path[-1]}/generated.py", "w").close()
        import generated
        assert find_spec("scans") is None
    """
    run(script), run(script)
    assert (tmp_path / "imports").read_text() == "xx"


def test_a_package_that_crashes_only_a_fresh_python_stays(run, site):
    crashing = "import os, torch; hasattr(torch, 'nms') or os.abort()"
    install(site, "torchvision", "0.19.0", {"torchvision/__init__.py": crashing}, ["torch==2.4.0"])
    assert run("import torch; torch.nms = None; assert find_spec('torchvision')").is_silent


def test_a_look_up_before_any_library_is_imported(machine, site):
    script = "import gpuguard, importlib.util; assert importlib.util.find_spec('torchvision') is None"
    assert machine(overlays=[extension(site, "torchvision")], env=ALONE).python("-c", script).events


def test_a_sound_package_is_neither_imported_nor_tried(run, site):
    extension(site, "torchvision", "_ZN3c105Error4whatEv", ["torch==2.5.0"], before="raise SystemExit")
    script = """
        import diffusers.utils.import_utils as answers
        assert answers._torchvision_available
        assert not {"torchvision", "torch", "gpuguard._integrations.hiding.trial"} & {*sys.modules}
        assert "gpuguard._diagnosis.catalogue" not in sys.modules
    """
    assert run(script).is_silent


def test_a_suspect_that_imports_stays(run, site):
    install(site, "torchvision", "0.19.0", requires=["torch==2.4.0"])
    assert run("assert find_spec('torchvision') and 'torchvision' not in sys.modules").is_silent


def test_a_suspect_that_crashes_python_does_so_elsewhere_and_takes_its_dependants_along(run, site):
    install(site, "torchvision", "0.19.0", {"torchvision/__init__.py": "import os; os.abort()"}, ["torch==2.4.0"])
    install(site, "timm", "1.0", {"timm/__init__.py": "import torchvision"}, ["torch", "torchvision"])
    install(site, "lpips", "1.0", requires=["torch", "torchvision"])
    outcome = run("assert not find_spec('timm') and not find_spec('torchvision') and find_spec('lpips')")
    assert outcome.output.count("torchvision==0.20.1") == 1


@pytest.mark.stack  # each lane has another Python, and the hook is on a private function of importlib
def test_the_programs_own_import_raises_the_same_error_with_the_diagnosis(run, site):
    extension(site, "torchaudio")
    script = """
        assert find_spec("torchaudio") is None
        try:
            import torchaudio
        except OSError as error:
            assert type(error) is OSError and "undefined symbol" in str(error)
            assert "torchaudio==2.5.1" in error.__notes__[0]
    """
    assert {action for _, action in run(script).actions} == {"fell-back", "raised"}


@pytest.mark.parametrize(
    ("handlers", "outcome"),
    [
        ("except ImportError: print('absent')", "absent"),
        ("except ImportError: print('absent')\nexcept OSError: print('own way')", "own way"),
        ("except ImportError: raise SystemExit('install it')", "OSError: "),
        ("except KeyError: pass", "OSError: "),
    ],
)
def test_a_look_up_by_import_that_is_ready_only_for_absence(run, site, handlers, outcome):
    write(
        extension(site, "torchaudio"), {"speech.py": "import torchaudio", "app.py": f"try: import speech\n{handlers}"}
    )
    assert re.search(f"(?m)^{outcome}", run("import app", check=False).output)


def test_lightning_which_looks_by_metadata(machine, site):
    here = machine(overlays=[extension(site, "torchvision"), overlay("lightning-utilities==0.15.2")], env=ALONE)
    script = """if True:
        import gpuguard
        from lightning_utilities.core.imports import RequirementCache as has
        assert has("torch>=2") and has("pytest") and not has("torchvision") and not has("torchvision>=0.8")
    """
    assert here.python("-c", script).actions == {("extension-abi-mismatch", "fell-back")}


@pytest.mark.stack
def test_failures_that_no_file_foretells(run, site):
    install(site, "torchvision", "0.20.1", {"torchvision/__init__.py": NMS})
    install(site, "torchao", "0.12.0", {"torchao/quantization.py": "import torch; torch.int1"})
    outcome = run("import diffusers.models; assert diffusers.models.uses == [] and not find_spec('torchvision')")
    assert outcome.actions == {("extension-abi-mismatch", "fell-back"), ("torchao-version-mismatch", "fell-back")}


def test_a_module_that_cannot_do_without_the_package_still_fails(run, site):
    install(site, "torchvision", "0.20.1", {"torchvision/__init__.py": NMS})
    outcome = run("import diffusers.images", check=False)
    assert outcome.status == 1
    assert "RuntimeError: operator torchvision::nms does not exist" in outcome.output
    assert "--force-reinstall torchvision==0.20.1" in outcome.output
    assert all(action != "fell-back" for _, action in outcome.actions)


@pytest.mark.parametrize("source", ["1 / 0", "import no_such_dependency"])
def test_an_unrecognised_failure_is_left_alone(run, site, source):
    install(site, "torchvision", "0.20.1", {"torchvision/__init__.py": source})
    outcome = run("import diffusers.models", check=False)
    assert (outcome.status, outcome.is_silent) == (1, True)


def test_a_library_that_looked_before_gpuguard_was_imported(run, site):
    extension(site, "torchvision")
    script = "assert not answers._torchvision_available"
    assert run(script, first="import diffusers.utils.import_utils as answers").events


@pytest.mark.parametrize("mode", ["strict", "repair"])
def test_modes_without_fallbacks_raise_at_the_import_and_not_at_the_look_up(run, site, mode):
    extension(site, "torchvision")
    script = """
        assert find_spec("torchvision") and not gpuguard.report()["events"]
        try:
            import diffusers.models
        except gpuguard.GuardError as error:
            assert isinstance(error, OSError)
    """
    assert run(script, GPUGUARD_MODE=mode).actions == {("extension-abi-mismatch", "raised")}


@pytest.mark.parametrize("env", [{"GPUGUARD_MODE": "off"}, {"GPUGUARD_DISABLE": "device,sdpa,companions"}, {}])
def test_turned_off(run, site, env):
    extension(site, "torchvision")
    script = "" if env else "gpuguard.uninstall()\n"
    script += (
        "import contextlib\nassert find_spec('torchvision')\nwith contextlib.suppress(OSError): import torchvision"
    )
    assert run(script, **env).is_silent


def test_forcing_hides_sound_companions(run, site):
    install(site, "torchvision", "0.20.1")
    outcome = run("assert not find_spec('torchvision'); import torchvision", GPUGUARD_FORCE="companions")
    assert outcome.actions == {("forced-fallback", "fell-back")}


def test_a_torchao_that_only_peft_rejects_is_hidden_only_from_peft(run, site):
    probe = """
        import importlib.util
        def is_torchao_available():
            if importlib.util.find_spec("torchao") is None:
                return False
            TORCHAO_MINIMUM_VERSION = str("0.12.0")
            if "0.10.0" < TORCHAO_MINIMUM_VERSION:
                raise ImportError("Found an incompatible version of torchao")
    """
    install(install(site, "torchao", "0.10.0"), "peft", "0.19.1", {"peft/import_utils.py": probe})
    script = (
        "import peft.import_utils as peft, torchao; assert not peft.is_torchao_available() and find_spec('torchao')"
    )
    assert "GuardError: [gpuguard] torchao-version" in run(script, check=False, GPUGUARD_MODE="strict").output
    outcome = run(script)
    assert "torchao==0.12.0" in outcome.events[0]["fix"]


def test_deepspeed_without_nvcc(machine, site):
    install(site, "deepspeed", "0.18.0", {"deepspeed/__init__.py": "raise Exception('CUDA_HOME does not exist')"})
    script = "import gpuguard, diffusers, importlib.util; assert not importlib.util.find_spec('deepspeed')"
    outcome = machine(gpu="t4", overlays=[site], env={**ALONE, "CUDA_HOME": site}).python("-c", script)
    assert outcome.actions == {("nvcc-missing", "fell-back")}


@pytest.mark.parametrize("step", ["installed.read_package", "failures._culprit", "preloading.wheel_libraries"])
def test_a_bug_of_ours_is_logged_and_changes_no_outcome(run, site, step):
    write(site, {"torchvision/__init__.py": NMS, "diffusers/broken.py": "raise KeyError"})
    script = f"""
        import ctypes, pytest
        from gpuguard._diagnosis.checks import installed
        from gpuguard._integrations.cuda_libraries import preloading
        from gpuguard._integrations.hiding import failures
        {step} = None
        assert find_spec("torchvision")
        with pytest.raises(KeyError):
            import diffusers.broken
        with pytest.raises(OSError):
            ctypes.CDLL("libcublas.so.99")
    """
    assert run(script, _GPUGUARD_RAISE_OWN_BUGS=None).actions == {("guard-error", "warned")}
