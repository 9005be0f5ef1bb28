"""Making a wheel, outside the environment. It is then installed, checked and undone as any other."""

import base64
import csv
import hashlib
import io
import os
import shutil
import sysconfig
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from gpuguard._compat.toolkits import Release, nvcc_wheels
from gpuguard._core.fixes import SetVariable
from gpuguard._diagnosis.checks.machine_info import MachineInfo
from gpuguard._diagnosis.checks.nvcc import fitting_toolkit
from gpuguard._machine.nvcc import installed_toolkits, nvcc_in
from gpuguard._machine.sources import REBUILT_FROM, local_source
from gpuguard._machine.toolkits import FROM_CONDA_FORGE, conda_for_nvcc
from gpuguard._packages import profile_of
from gpuguard._toolchain.toolkit_home import home_for

from .commands import Command, Runner
from .installers import any_pip
from .output import FixError

Maker = Callable[[Path, Runner], None]  # it leaves one wheel in that folder
_LEFT_BY_BUILDS = shutil.ignore_patterns("*.egg-info", "*.cpython-*.so", "*.cp3*.pyd")


def build_wheel(name: str, source: str, machine: MachineInfo, out: Path, runner: Runner) -> None:
    home, origin = _toolkit(machine, runner), source
    if folder := local_source(source):
        source = str(_clean_copy(folder, runner.scratch / f"source of {name}".replace(" ", "-")))
    settings = getattr(profile_of(name).part("causes"), "BUILD_SETTINGS", ())
    variables = {each.name: each.value or "" for each in settings if isinstance(each, SetVariable)} | {
        "CUDA_HOME": str(home),
        "FORCE_CUDA": "1",
        "TORCH_CUDA_ARCH_LIST": ";".join(
            f"{arch // 10}.{arch % 10}" for arch in sorted({g.arch for g in machine.usable_gpus})
        ),
        "PATH": os.pathsep.join([str(home / "bin"), sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
    }
    options = ("--verbose", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-binary", name)
    command = any_pip().command("wheel", *options, "--wheel-dir", str(out), source)
    runner.run(f"Building {name}, which can take long", Command(command.arguments, {**command.variables, **variables}))
    _note_source(next(out.glob("*.whl")), origin)


def _note_source(file: Path, source: str) -> None:
    """Installed from a folder of wheels, it would no longer say where it came from."""
    draft = file.rename(file.with_suffix(".draft"))
    with zipfile.ZipFile(draft) as built, zipfile.ZipFile(file, "w") as wheel:
        info = next(name.split("/")[0] for name in built.namelist() if name.endswith(".dist-info/WHEEL"))
        for entry in built.infolist():
            if entry.filename != f"{info}/RECORD":
                wheel.writestr(entry, built.read(entry))
        wheel.writestr(f"{info}/{REBUILT_FROM}", source)
        _write_record(wheel, info)
    draft.unlink()


def _write_record(wheel: zipfile.ZipFile, info: str) -> None:
    csv.writer(listing := io.StringIO()).writerows(
        [*(_row(wheel, each) for each in wheel.infolist() if not each.is_dir()), (f"{info}/RECORD", "", "")]
    )
    wheel.writestr(f"{info}/RECORD", listing.getvalue())


def _row(wheel: zipfile.ZipFile, entry: zipfile.ZipInfo) -> tuple[str, str, int]:
    digest = base64.urlsafe_b64encode(hashlib.sha256(wheel.read(entry)).digest()).decode().rstrip("=")
    return entry.filename, f"sha256={digest}", entry.file_size


def _clean_copy(folder: Path, copy: Path) -> Path:
    """The user's folder is not written to, and what was built there for another torch is not used again."""

    def left_out(parent: str, names: list[str]) -> set[str]:
        environments = {name for name in names if Path(parent, name, "pyvenv.cfg").exists()}
        return _LEFT_BY_BUILDS(parent, names) | environments | ({"build", "dist"} if Path(parent) == folder else set())

    return Path(shutil.copytree(folder, copy, symlinks=True, ignore=left_out))


def _toolkit(machine: MachineInfo, runner: Runner) -> Path:
    """One that is fetched for a build is gone after it."""
    if found := fitting_toolkit(installed_toolkits(), machine.build, machine.usable_gpus):
        return home_for(Path(found.path))
    cuda, target = machine.build.cuda or Release(0, 0), runner.scratch / "toolkit"
    if wheels := nvcc_wheels(cuda, has_cccl=False):
        runner.run(f"Fetching nvcc {cuda}", any_pip().install(wheels, "--no-deps", "--target", str(target)))
        return home_for(nvcc_in(target / "nvidia" / f"cu{cuda.major}"), runner.scratch)
    return home_for(nvcc_in(_fetch_from_conda_forge(cuda, target, runner)), runner.scratch)


def _fetch_from_conda_forge(cuda: Release, prefix: Path, runner: Runner) -> Path:
    if (conda := conda_for_nvcc(cuda)) is None:
        raise FixError(f"No toolkit here fits. Install CUDA {cuda}; on Linux, micromamba or conda on PATH would do.")
    packages = (f"cuda-nvcc-impl={cuda}", f"cuda-version={cuda}")
    options = ("--yes", "--quiet", "--prefix", str(prefix), "--override-channels", "--channel", "conda-forge")
    runner.run(f"Fetching nvcc {cuda} from conda-forge", Command([str(conda), "create", *options, *packages]))
    return prefix


def pack_nvcc(cuda: Release, out: Path, runner: Runner) -> None:
    """NVIDIA's wheels have no nvcc before CUDA 13. This one is laid out as theirs are."""
    prefix, module = _fetch_from_conda_forge(cuda, runner.scratch / "nvcc", runner), FROM_CONDA_FORGE.replace("-", "_")
    info = f"{module}-{cuda}.dist-info"
    texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: {FROM_CONDA_FORGE}\nVersion: {cuda}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n",
    }
    out.mkdir(exist_ok=True)
    with zipfile.ZipFile(out / f"{module}-{cuda}-py3-none-any.whl", "w", strict_timestamps=False) as wheel:
        for name, file in _compilers_files(prefix):
            wheel.write(file, f"{module}/{name}")
        for name, text in texts.items():
            wheel.writestr(f"{info}/{name}", text)
        _write_record(wheel, info)


def _compilers_files(prefix: Path) -> Iterator[tuple[str, Path]]:
    """Without the shared libraries, for which torch's serve."""
    target = next(prefix.glob("targets/*-linux"))
    for root, pattern in (
        (prefix, "bin/**/*"),
        (prefix, "nvvm/bin/*"),
        (prefix, "nvvm/libdevice/*"),
        (target, "include/**/*"),
        (target, "lib/libcu*.a"),
    ):
        yield from ((file.relative_to(root).as_posix(), file) for file in root.glob(pattern) if file.is_file())
