"""Our launcher beside the one that each release of Triton builds, over a driver that writes down what it is given."""

import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hardware import healthy_machines
from tests.jobs import windows_support
from tests.support import overlays

ON_WINDOWS = sys.platform == "win32"
LINUX_VERSIONS = ["3.1.0", "3.2.0", "3.3.1", "3.4.0", "3.5.0", "3.6.0", "3.7.1", "3.8.0", "3.9.0"]
PACKAGE, VERSIONS = ("triton-windows", list(healthy_machines.WINDOWS)) if ON_WINDOWS else ("triton", LINUX_VERSIONS)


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
    """Triton's account of a descriptor that the driver refuses differs between releases, and ours is shorter.

    TinyCC leaves a descriptor misaligned.
    """
    brief = re.compile(r"Failed to create tensor map descriptor: (.*)\n(?s:.*)")
    return {
        name: [brief.sub(r"\1", result), notes.replace(" misaligned", "")]
        for name, (result, notes) in transcript.items()
    }


@pytest.mark.thorough
@pytest.mark.parametrize("version", VERSIONS)
def test_the_driver_gets_the_same_bytes_and_the_user_the_same_errors(machine, driver, version):
    installed = importlib.metadata.distribution(PACKAGE)
    is_installed = installed.version == version
    folder = Path(installed.locate_file("")) if is_installed else overlays.overlay(f"{PACKAGE}=={version}")
    compiler = folder / "triton" / "runtime" / "tcc" / "tcc.exe" if ON_WINDOWS else None
    computer = machine(
        overlays=[] if is_installed else [folder], env={"TRITON_LIBCUDA_PATH": driver.parent, "CC": compiler}
    )
    tritons = computer.run("launcher_transcript:record", str(driver))
    assert tritons.is_silent
    assert sum("launch" in notes for _, notes in tritons.value.values()) > 100
    for module in ("__triton_launcher", "cuda_utils"):  # a cache may outlive the compiler, and hold only the second
        if built := [path for path in computer.scratch.rglob(f"{module}*") if path.suffix in (".so", ".pyd")]:
            for path in built:
                path.unlink()
            ours = computer.run("launcher_transcript:record", str(driver), env={"CC": driver.with_name("absent.exe")})
            assert ours.actions == {("no-compiler", "repaired")}
            assert "misaligned " not in "".join(notes for _, notes in ours.value.values())
            got, wanted = comparable(ours.value), comparable(tritons.value)
            assert list(got) == list(wanted)
            assert [(name, got[name], wanted[name]) for name in got if got[name] != wanted[name]] == []
    assert built
