"""Throwaway environments, and a guarded library that costs nothing to import."""

import os
import site
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.machine import ROOT, Machine

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX system")

# The hook waits for mslk, but only a submodule of it is patched, so an empty one will do.
SAY_IF_GUARDED = "import sys, mslk; print('gpuguard' in sys.modules)"
RECORD_A_FAULT = """
import mslk, sys
assert "gpuguard" in sys.modules
from gpuguard._core.ladder import forced_fault
forced_fault("triton", sys.argv[1]).record_fallback("slower")
"""


@dataclass
class Environment:
    """A Python, and a folder to work in."""

    machine: Machine
    python: str = sys.executable
    site_packages: Path | None = None

    @property
    def folder(self):
        return self.machine.scratch

    def write(self, name, text="", *, executable=False):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        if executable:
            path.chmod(0o755)
        return path

    def start(self, *command, env=None, **options):
        variables = self.machine.environment(env)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(list(map(str, command)), env=variables, cwd=self.folder, text=True, **pipes | options)

    def call(self, *command, env=None, input=""):
        """Return the exit status, stdout and stderr."""
        with self.start(*command, env=env) as process:
            output, errors = process.communicate(input, timeout=600)
        return process.returncode, output.strip(), errors.strip()

    def run(self, *arguments, **options):
        return self.call(self.python, *arguments, **options)

    def gpuguard(self, *arguments, **options):
        return self.run("-m", "gpuguard", *arguments, **options)


def this_environment(machine):
    environment = Environment(machine)
    environment.write("mslk.py")
    return environment


def empty_environment(machine):
    home = machine.scratch / "my env"
    venv.create(home, symlinks=sys.platform != "win32")
    paths = sysconfig.get_paths("nt" if sys.platform == "win32" else "posix_prefix", {"base": home, "platbase": home})
    python = os.path.join(paths["scripts"], "python.exe" if sys.platform == "win32" else "python")
    machine.env = {"PYTHONPATH": None, **machine.env}
    environment = Environment(machine, python, Path(paths["purelib"]))
    (environment.site_packages / "mslk.py").write_text("")
    return environment


def environment_with_gpuguard(machine):
    """It sees this checkout as an editable install would, and this lane's packages, but none of their .pth files."""
    environment = empty_environment(machine)
    folders = "\n".join([str(ROOT), *site.getsitepackages()])
    (environment.site_packages / "_checkout.pth").write_text(folders)
    for name in ("gpuguard_run.pth", "gpuguard_run.start"):
        (environment.site_packages / name).write_bytes((ROOT / name).read_bytes())
    return environment
