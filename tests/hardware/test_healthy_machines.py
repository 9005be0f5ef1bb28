"""No false alarm: on each healthy machine the doctor exits with 0, and the guard has nothing to watch or to repair."""

import json
import sys

import pytest

from gpuguard._machine.cuda_wheels import CUDA_LIBRARY
from gpuguard._machine.elf import read_elf
from gpuguard._machine.packages import package_folder
from tests.hardware.healthy_machines import HEALTHY
from tests.support import overlays

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux builds")

# The lane's own packages stay out of sight, since they go with another torch.
OUR_DEPENDENCIES = ("nvidia-ml-py", "packaging", "setuptools")
EXAMINE = """
import json, os, pathlib, sys
from tests.jobs.healthy_machine import examine
pathlib.Path(os.environ["JOB_RESULT"]).write_text(json.dumps(examine(*json.loads(sys.argv[1]))))
"""


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def lay_out_packages(site, row):
    cubins = " ".join(f"-gencode arch=compute_{arch},code=sm_{arch}" for arch in row.cubins.split())
    write(site / "torch/__init__.py", "")
    write(site / "torch/version.py", f"__version__ = '{row.torch}'\ncuda: Optional[str] = '{row.cuda}'\nhip = None\n")
    write(site / "torch/include/ATen/cuda/CUDAConfig.h", f'#define NVCC_FLAGS_EXTRA "{cubins}"')
    if row.packages:  # the doctor looks their symbols up in torch's own libraries
        (site / "torch/lib").symlink_to(overlays.overlay(f"torch=={row.torch.partition('+')[0]}") / "torch/lib")
    else:
        (site / "torch/lib").mkdir()
        (site / "torch/lib/libc10.so").symlink_to(package_folder("torch") / "lib/libc10.so")
    requirement = f"Requires-Dist: triton=={row.triton}\n" if row.asks_for_triton else ""
    write(site / f"torch-{row.torch}.dist-info/METADATA", f"Name: torch\nVersion: {row.torch}\n{requirement}")
    if row.triton:
        wheel, (name, version) = overlays.overlay(f"triton=={row.triton}"), row.triton_package or ("triton", row.triton)
        (site / "triton").symlink_to(wheel / "triton")
        metadata = site / f"{name.replace('-', '_')}-{version}.dist-info"
        write(metadata / "METADATA", f"Name: {name}\nVersion: {version}\n")
        for file in wheel.glob("*.dist-info/entry_points.txt"):
            (metadata / file.name).symlink_to(file)


def variables_of(row, folder):
    env = {**row.env, **({"TRITON_PTXAS_PATH": str(overlays.ptxas(row.ptxas))} if row.ptxas else {})}
    torchs = map(read_elf, folder.glob("site/torch/lib/libtorch_c*.so"))  # its CUDA wheels are not laid out
    linked = [name for library in torchs for name in library.needed if CUDA_LIBRARY.fullmatch(name)]
    for name in (*row.system_libraries, *linked):
        write(folder / "lib" / name, "")
        env["LD_LIBRARY_PATH"] = str(folder / "lib")
    if row.compatibility_driver:
        version, cuda = row.compatibility_driver
        write(folder / f"compat/lib/libcuda.so.{version}", "")
        (folder / "compat/lib/libcuda.so.1").symlink_to(f"libcuda.so.{version}")
        env |= {"LD_LIBRARY_PATH": str(folder / "compat/lib"), "SIMGPU_DRIVER": f"{row.driver},{cuda},91"}
    return env


@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(machine, tmp_path, name):
    row = HEALTHY[name]
    lay_out_packages(tmp_path / "site", row)
    others = [overlays.overlay(*OUR_DEPENDENCIES), *map(overlays.overlay, row.packages)]
    computer = machine(gpu=row.gpus, driver=row.driver, overlays=[tmp_path / "site", *others])
    outcome = computer.python("-S", "-c", EXAMINE, json.dumps([variables_of(row, tmp_path), row.processor, row.kernel]))
    found = outcome.value
    complaints = [(each["code"], each["severity"]) for each in found["diagnoses"] if each["severity"] != "info"]
    assert complaints == ([] if row.triton else [("triton-missing", "warning")]), found["diagnoses"]
    assert (found["status"], found["is_watched"], found["mismatch"]) == (0, False, None)
    assert outcome.is_silent
