"""Real releases of single packages, laid over a lane the way a stray install shadows the intended one."""

import contextlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HOME = Path(__file__).resolve().parents[2] / ".nox" / "overlays"


def location(*requirements, python=sys.implementation.cache_tag, platform=sys.platform):
    name = "+".join(requirements).replace("==", "-")
    return HOME / (f"{name}-{python}" if platform == "linux" else f"{name}-{python}-{platform}")


def overlay(*requirements, wheels_for=None):
    """Return a folder for PYTHONPATH that holds these packages alone, installing them on first use.

    `wheels_for` names another Python, for a package whose compiled part is not going to be loaded.
    """
    target = location(*requirements)
    if not target.exists():
        HOME.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=HOME))
        install = ["pip", "install", "--quiet", "--no-deps", "--python", sys.executable, "--target", draft]
        install += ["--python-version", wheels_for] if wheels_for else []
        subprocess.run([sys.executable, "-m", "uv", *install, *requirements], check=True)
        try:
            draft.rename(target)
        except OSError:  # another test process was quicker
            shutil.rmtree(draft)
    return target


def ptxas(cuda):
    """Return NVIDIA's ptxas of this CUDA release."""
    version = {"12.1": "12.1.105", "12.6": "12.6.85", "12.8": "12.8.93"}[cuda]
    name = "ptxas.exe" if sys.platform == "win32" else "ptxas"
    return overlay(f"nvidia-cuda-nvcc-cu12=={version}") / "nvidia" / "cuda_nvcc" / "bin" / name


def altered(source, target, replacements):
    """Mirror an overlay with links, replacing some files by other files, or removing them (None)."""
    shutil.copytree(source, target, copy_function=os.symlink)
    for relative, replacement in replacements.items():
        (target / relative).unlink()
        if replacement is not None:
            (target / relative).symlink_to(replacement)
    return target


def unknown_triton():
    """The lane's Triton, but with a call in its C that gpuguard does not know, and so cannot stand in for."""
    installed = importlib.metadata.distribution("triton")
    target, nvidia = location(f"unknown-triton=={installed.version}"), Path("triton", "backends", "nvidia")
    if not target.exists():
        HOME.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=HOME) as scratch:
            draft, ignored = Path(scratch, "site"), shutil.ignore_patterns("__pycache__")
            shutil.copytree(installed.locate_file("triton"), draft / "triton", copy_function=os.symlink, ignore=ignored)
            for name, addition in {"driver.py": "", "driver.c": "void later(void) { cuLaunchLater(); }\n"}.items():
                text = (draft / nvidia / name).read_text()  # driver.py seeks driver.c beside its real path
                (draft / nvidia / name).unlink()
                (draft / nvidia / name).write_text(text + addition)
            with contextlib.suppress(OSError):  # another test process was quicker
                draft.rename(target)
    return target


def cpu_torch():
    """Return a folder with a real CPU build of torch. Such wheels are on torch's own index, or wherever pip is told."""
    target = location("torch==2.13.0+cpu")
    if not target.exists():
        HOME.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=HOME) as scratch:
            pip = [sys.executable, "-m", "uv", "tool", "run", "--quiet", "--python", sys.executable, "pip"]
            download = [*pip, "download", "--quiet", "--no-deps", "--dest", scratch, "torch==2.13.0+cpu"]
            if subprocess.run(download, capture_output=True).returncode:
                subprocess.run([*download, "--index-url", "https://download.pytorch.org/whl/cpu"], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                needed = [name for name in wheel.namelist() if not name.startswith(("torch/include/", "torch/test/"))]
                wheel.extractall(Path(scratch, "site"), needed)
            for program in Path(scratch, "site", "torch", "bin").glob("*"):
                program.chmod(0o755)
            with contextlib.suppress(OSError):  # another test process was quicker
                Path(scratch, "site").rename(target)
    return target
