"""The checks and the version matrix. `nox` runs lint, types and the main lane; `nox -t matrix` runs the other lanes."""

import os
import shutil
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True

# The lanes use several Pythons. nox downloads those that it cannot find, and does not look inside pyenv.
PYENV = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
os.environ["PATH"] = os.pathsep.join([os.environ["PATH"], *map(str, PYENV.glob("versions/3.*/bin"))])
NEWEST_PYTHON = next((version for version in ("3.15", "3.14") if shutil.which(f"python{version}")), "3.13")

MAIN_LANE = "2.8"
nox.options.sessions = ["lint", f"torch-{MAIN_LANE}"]
# Without bytecode, each of the many child processes would compile its libraries' source again.
WITH_BYTECODE = {"PYTHONDONTWRITEBYTECODE": None}

# torch release -> Python, and what is installed beside it. Each torch brings its own Triton.
LANES = {
    "2.8": (
        "3.11",
        [
            "torch==2.8.0",
            "xformers==0.0.32.post2",
            "numpy",
            "transformers==4.57.1",
            "diffusers==0.35.2",
            "liger-kernel==0.6.4",
            "fla-core==0.4.0",
            "ipython",
        ],
    ),
    "2.1": ("3.10", ["torch==2.1.2", "xformers==0.0.23.post1", "numpy<2", "setuptools<70"]),
    "2.6": ("3.12", ["torch==2.6.0", "xformers==0.0.29.post3", "numpy", "setuptools", "transformers==5.27.1"]),
    "2.16": (NEWEST_PYTHON, ["torch==2.16.0", "xformers==0.0.36", "numpy"]),
}


def run_tests(session: nox.Session, markers: str) -> None:
    session.run("pytest", "-q", "-n", "auto", "--dist", "loadgroup", "-m", markers, *session.posargs, env=WITH_BYTECODE)


def add_lane(torch: str, python: str, packages: list[str]) -> None:
    @nox.session(name=f"torch-{torch}", python=python, tags=[] if torch == MAIN_LANE else ["matrix"])
    def lane(session: nox.Session) -> None:
        """The tests, on one stack. Only the main lane runs those that do not depend on the stack."""
        session.install("--group", "test", "--editable", ".", *packages)
        run_tests(session, "not thorough" if torch == MAIN_LANE else "stack")


@nox.session
def quick(session: nox.Session) -> None:
    """The tests that need no torch."""
    session.install("--group", "test", "--editable", ".")
    session.run("pytest", "-q", "-n", "auto", "-m", "not job", "@tests/quick.txt", *session.posargs, env=WITH_BYTECODE)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, and strict mypy on the source."""
    session.install("--group", "tables", "--editable", ".", "ruff", "mypy", "torch==2.16.0", "numpy")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")


for release, lane_settings in LANES.items():
    add_lane(release, *lane_settings)


@nox.session(python=LANES[MAIN_LANE][0], tags=["matrix"])
def thorough(session: nox.Session) -> None:
    """The main lane's long tests, which would make the first check of a change too slow."""
    session.install("--group", "test", "--editable", ".", *LANES[MAIN_LANE][1])
    run_tests(session, "thorough")


@nox.session(python="3.13", reuse_venv=False)
def newest(session: nox.Session) -> None:
    """The tests that depend on the stack, on today's releases. No other command runs it: upstream can fail it."""
    session.install("--group", "test", "--editable", ".", "--upgrade", "torch", "numpy", "transformers", "diffusers")
    # Asked for together, a companion that pins an older torch would hold torch back.
    session.install("--no-deps", "--upgrade", "triton", "xformers")
    run_tests(session, "stack")


@nox.session(python="3.12", tags=["matrix"])
def wine(session: nox.Session) -> None:
    """The Windows tests and the platform-neutral ones, on a Windows Python."""
    run_under_wine(session, "selection.txt")


@nox.session(name="wine-long", python="3.12")
def wine_long(session: nox.Session) -> None:
    """All fixes and all releases' launchers. No other command runs it: Wine starts their many processes slowly."""
    run_under_wine(session, "long.txt")


def run_under_wine(session: nox.Session, selection: str) -> None:
    if not (shutil.which("wine") and shutil.which("micromamba")):
        session.skip("needs Wine and micromamba")
    session.install("uv")
    session.run_install("python", "tests/windows/wine.py", "--version")  # its first run installs
    tests = ["-q", "-n", "2", "--dist", "loadgroup", f"@tests/windows/{selection}", *session.posargs]
    session.run("python", "tests/windows/wine.py", "-m", "pytest", *tests)
