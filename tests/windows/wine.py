"""Run a real Windows Python under Wine: `python tests/windows/wine.py -m pytest ...`.

The first run puts Python, torch and triton-windows in .nox/wine-python. It needs Wine, micromamba, uv and
Python 3.11 or later.
"""

import ctypes
import fcntl
import os
import runpy
import shutil
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parents[2]
HOME = ROOT / ".nox" / "wine-python"
PYTHON = "3.12"
# tests/support/overlays.py cannot install these itself: there is no network inside Wine.
TRITONS = runpy.run_path(str(ROOT / "tests" / "hardware" / "healthy_machines.py"))["WINDOWS"]
OVERLAYS = ["nvidia-cuda-nvcc-cu12==12.6.85", "nvidia-cuda-nvcc-cu12==12.8.93"]
OVERLAYS += [f"triton-windows=={version}" for version in TRITONS if not version.startswith("3.4")]
SETTINGS = {
    "WINEPREFIX": str(HOME / "prefix"),
    "WINEDEBUG": "-all",
    # No downloads of Mono and Gecko, no debugger on a crash, and no WMI or C runtime from Wine, which crash Python.
    "WINEDLLOVERRIDES": "mscoree,mshtml,wbemprox,winedbg.exe=;ucrtbase=n,b",
    "KMP_AFFINITY": "disabled",  # Intel's OpenMP asks for a processor map that Wine lacks
    "LC_ALL": "C.UTF-8",  # or Wine cannot store a non-ASCII file name
}
# A .pth file. Wine 8 aborts in CopyFile2, and shutil can do without it.
START_UP = f"Z:{ROOT}\nimport _winapi; vars(_winapi).pop('CopyFile2', None)\n"


def find_wine():
    """Debian keeps the 64-bit loader off PATH, behind a script that asks for a 32-bit Wine too."""
    return shutil.which("/usr/lib/wine/wine64") or shutil.which("wine64") or shutil.which("wine")


def leave_the_network():
    """Where the kernel allows it, this thread's children get only a loopback of their own, which asyncio needs."""
    new_network, set_flags, up = 0x40000000, 0x8914, 1
    if ctypes.CDLL(None).unshare(new_network) == 0:
        with socket.socket() as handle:
            fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def wine(*command):
    """Run a Windows program, and return its exit status."""
    leave_the_network()
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "VIRTUAL_ENV"))}
    # Wine gives a Windows program usable handles for pipes, but not for every terminal or file.
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([find_wine(), *command], env=env | SETTINGS, **pipes) as process:
        while chunk := process.stdout.read1():
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
    return process.returncode


def install(target, *requirements):
    windows = ["--python-platform", "windows", "--python-version", PYTHON]
    subprocess.run(["uv", "pip", "install", "--quiet", *windows, "--target", target, *requirements], check=True)


def set_up_python(requirements):
    folder = HOME / "python"
    create = ["create", "--quiet", "--yes", "--prefix", folder, "--platform", "win-64", "--channel", "conda-forge"]
    subprocess.run(["micromamba", *create, f"python={PYTHON}"], check=True)
    shutil.rmtree(folder / "lib", ignore_errors=True)  # Windows would take it for Lib
    install(folder / "Lib" / "site-packages", *requirements)
    (folder / "Lib" / "site-packages" / "gpuguard.pth").write_text(START_UP, encoding="utf-8")


def set_up_overlays():
    location = runpy.run_path(str(ROOT / "tests" / "support" / "overlays.py"))["location"]
    for requirement in OVERLAYS:
        folder = location(requirement, python=f"cpython-{PYTHON.replace('.', '')}", platform="win32")
        if not folder.exists():
            install(folder, "--no-deps", requirement)


def set_up():
    requirements = Path(__file__).with_name("requirements.txt").read_text().split()
    requirements += tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    stamp, wanted = HOME / "installed.txt", "\n".join([START_UP, PYTHON, *requirements])
    if stamp.exists() and stamp.read_text().startswith(wanted):
        set_up_overlays()
        return
    shutil.rmtree(HOME, ignore_errors=True)
    HOME.mkdir(parents=True)
    with ThreadPoolExecutor() as pool:
        steps = [pool.submit(set_up_python, requirements), pool.submit(set_up_overlays)]
        if wine("winecfg", "-v", "win10"):
            sys.exit("Wine could not create its prefix")
        for step in steps:
            step.result()
    stamp.write_text(wanted)


if __name__ == "__main__":
    if missing := [name for name in ("micromamba", "uv") if not shutil.which(name)] + ["Wine"] * (not find_wine()):
        sys.exit(f"The Wine lane needs {' and '.join(missing)}: see docs/testing.md.")
    set_up()
    sys.exit(wine(HOME / "python" / "python.exe", *sys.argv[1:]))
