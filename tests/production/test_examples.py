import shutil
import subprocess
import sys

import pytest

from tests.support.machine import ROOT


@pytest.mark.parametrize(
    ("name", "line"),
    [("decorator", "survived no-compiler, and used its fallback 3 times"), ("strict_mode", "Refused no-compiler")],
)
def test_the_example_does_what_it_says(machine, name, line):
    assert line in machine().python(ROOT / "examples" / f"{name}.py").output


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_the_example_and_the_doctor_run(machine, tmp_path, source):
    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)

    project, site, uv = tmp_path / "project", tmp_path / "site", (sys.executable, "-m", "uv")
    for name in ("gpuguard", "_gpuguard_pyinstaller"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in (
        "pyproject.toml",
        "README.md",
        "LICENSE",
        ".gitignore",
        "_gpuguard_hook.py",
        *ROOT.glob("gpuguard_run.*"),
    ):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(*uv, "build", "--wheel", "--out-dir", tmp_path, project)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ("git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for step in (["init"], ["add", "."], ["commit", "-m", "Add the project"]):
            run(*git, *step)
        requirement = f"git+{project.as_uri()}"
    run(*uv, "pip", "install", "--python", sys.executable, "--target", site, requirement)
    assert not (site / "torch").exists()
    assert (site / "gpuguard" / "py.typed").exists()

    user = machine(env={"PYTHONPATH": site, "TORCHINDUCTOR_VEC_ISA_OK": None})
    assert str(site) in user.python("-c", "import gpuguard; print(gpuguard.__file__)").output
    example = user.python(shutil.copy(ROOT / "examples" / "one_import.py", user.scratch))
    assert example.actions == {("no-compiler", "fell-back")}
    assert "torch.compile" in user.python("-m", "gpuguard", "doctor", check=False).output
