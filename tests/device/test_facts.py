"""Reading the machine: real files in, records out."""

import os
import shutil
import struct
import sys

import pytest

from gpuguard._machine import binaries
from gpuguard._machine.driver import driver_fault
from gpuguard._machine.gpus import NvmlInfo
from gpuguard._machine.libraries import read_libraries
from gpuguard._machine.packages import package_folder
from gpuguard._machine.ranks import has_peers


@pytest.mark.skipif(package_folder("torch") is None, reason="needs torch")
def test_a_real_library_is_whole_and_its_first_half_is_not(tmp_path):
    (library,) = package_folder("torch").glob("lib/*c10.[sd]*")
    assert not binaries.is_damaged(library)
    for size in (library.stat().st_size // 2, 10, 0):
        copy = shutil.copy(library, tmp_path / "copy")
        os.truncate(copy, size)
        assert binaries.is_damaged(copy)
    assert binaries.is_damaged(tmp_path / "absent")


def test_versions_of_a_windows_library(tmp_path):
    header = bytearray(b"MZ".ljust(0x200, b"\0"))
    struct.pack_into("<I", header, 0x3C, 0x80)
    struct.pack_into("<4s20xHBB", header, 0x80, b"PE", 0x20B, 14, 44)
    library = tmp_path / "msvcp140.dll"
    library.write_bytes(header + struct.pack("<III", 0xFEEF04BD, 0x10000, 14 << 16 | 29))
    assert (binaries.linker_version(library), binaries.file_version(library)) == ((14, 44), (14, 29))
    library.write_bytes(b"MZ")
    assert binaries.linker_version(library) is binaries.file_version(library) is None


@pytest.mark.parametrize(
    ("problem", "vendor", "code"),
    [
        ("Driver Not Loaded", "0x10de", "driver-unavailable"),
        ("Driver Not Loaded", "0x8086", None),
        ("NVML Shared Library Not Found", "0x10de", None),
        ("RM has detected an NVML/RM version mismatch.", "0x8086", "driver-library-mismatch"),
    ],
)
def test_a_silent_driver_is_a_fault_only_beside_a_card(tmp_path, problem, vendor, code):
    (device := tmp_path / "slot").mkdir()
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text("0x030200\n")
    assert driver_fault(NvmlInfo(problem=problem), tmp_path) == code


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no library path")
def test_only_a_different_library_of_the_same_name_shadows(tmp_path, monkeypatch):
    files = {"nvidia/cudnn/lib/libcudnn.so.9": "9.10", "same/libcudnn.so.9": "9.10", "other/libcudnn.so.9": "9.1"}
    files |= {"older/libcudnn.so.8": "8", "toolkit/include/cuda.h": "#define CUDA_VERSION 11080"}
    for name, contents in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(contents)
    monkeypatch.setenv("LD_LIBRARY_PATH", ":".join(str(tmp_path / name) for name in ("same", "other", "older", "gone")))
    monkeypatch.setenv("CUDA_PATH", str(tmp_path / "toolkit"))
    libraries = read_libraries(tmp_path / "torch")
    assert [folder.shadows for folder in libraries.path] == [(), ("libcudnn.so.9",), (), ()]
    assert libraries.cuda_path_release == (11, 8)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, False),
        ({"RANK": "0", "WORLD_SIZE": "1"}, False),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, False),
        ({"WORLD_SIZE": "8"}, True),
        ({"LOCAL_RANK": "0"}, True),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, True),
        ({"SLURM_STEP_NUM_TASKS": "1", "RANK": "0", "WORLD_SIZE": "4"}, True),
    ],
)
def test_launchers(monkeypatch, env, expected):
    monkeypatch.setattr(os, "environ", env)
    assert has_peers() is expected
