"""Our launcher beside the one that each release of Triton builds, over a driver that writes down what it is given."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs import windows_support
from tests.support import overlays

ON_WINDOWS = sys.platform == "win32"
LINUX_WHEELS = ["3.1.0", "3.2.0", "3.3.1", "3.4.0", "3.5.0", "3.6.0", "3.7.1", "3.8.0", "3.9.0"]
WINDOWS_WHEELS = ["3.2.0.post21", "3.6.0.post26", "3.8.0.post29"]
WHEELS = (
    [f"triton-windows=={each}" for each in WINDOWS_WHEELS] if ON_WINDOWS else [f"triton=={v}" for v in LINUX_WHEELS]
)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    source, folder = Path(__file__).with_name("driver.c"), tmp_path_factory.mktemp("driver")
    library = folder / ("nvcuda.dll" if ON_WINDOWS else "libcuda.so.1")
    if ON_WINDOWS:
        windows_support.build(source.read_text(), library)
    else:
        subprocess.run(["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library], check=True)
        (folder / "libcuda.so").symlink_to(library)
    return library


def comparable(transcript):
    """Triton's account of a descriptor that the driver refuses differs between releases, and ours is shorter."""
    brief = re.compile(r"Failed to create tensor map descriptor: (.*)\n(?s:.*)")
    return {name: [brief.sub(r"\1", result), notes] for name, (result, notes) in transcript.items()}


@pytest.mark.thorough
@pytest.mark.parametrize("wheel", WHEELS)
def test_the_driver_gets_the_same_bytes_and_the_user_the_same_errors(machine, driver, wheel):
    def record(**env):
        computer = machine(overlays=[overlays.overlay(wheel)], env={"TRITON_LIBCUDA_PATH": driver.parent, **env})
        return computer.run("launcher_transcript:record", str(driver))

    tritons, ours = record(), record(CC=driver.with_name("absent.exe"))
    assert tritons.is_silent
    assert ours.actions == {("no-compiler", "repaired")}
    assert comparable(ours.value) == comparable(tritons.value)
    assert sum("launch" in notes for _, notes in ours.value.values()) > 100
