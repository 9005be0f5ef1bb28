"""Each way in which Triton's C modules fail to build or load, on a computer that has gcc."""

import os
import sysconfig
import tempfile
from pathlib import Path

import pytest
import triton

import gpuguard
from gpuguard._core import state
from gpuguard._integrations.triton import history
from gpuguard._toolchain import libcuda
from tests.jobs import kernels, launcher
from tests.jobs.scenarios import actions

NVIDIA = triton.backends.backends["nvidia"].driver


def new_folder():
    return tempfile.mkdtemp(dir=os.getcwd())


def use_compiler(patch, script):
    path = Path(new_folder(), "cc")
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    patch.setenv("CC", str(path))


def a_compiler_that_fails(patch):
    use_compiler(patch, "exit 1")


def a_compiler_that_cannot_be_run(patch):
    use_compiler(patch, "")
    os.chmod(os.environ["CC"], 0o644)


def no_python_headers(patch):
    paths = sysconfig.get_paths() | {"include": new_folder()}
    patch.setattr(sysconfig, "get_paths", lambda *_, **__: paths)


def no_libcuda_to_link(patch):
    """The first repair offers the linker a link to the driver. Here there is no folder for one."""
    patch.setattr(libcuda, "folder_of_links", lambda library: None)
    patch.setattr(libcuda, "loaded_libcuda", lambda: Path(new_folder(), "libcuda.so.595"))
    patch.delenv("LIBRARY_PATH", raising=False)
    patch.delenv("TRITON_LIBCUDA_PATH")
    patch.delenv("LD_LIBRARY_PATH")


def a_module_that_does_not_load(patch):
    use_compiler(patch, 'exec gcc "$@" -DPyErr_Occurred=absent_function')


def repairs_of(faults):
    """Return what is reported for each fault, once kernels have given the right values."""
    reported = {}
    for fault in faults:
        state.reset()
        history.driver.repair = None
        for name in ("libcuda_dirs", "library_dirs"):
            function = NVIDIA.__init__.__globals__[name]
            (function if hasattr(function, "cache_clear") else function.__wrapped__).cache_clear()
        with pytest.MonkeyPatch.context() as patch, gpuguard.guard(mode="repair"):
            patch.setenv("TRITON_CACHE_DIR", new_folder())
            globals()[fault](patch)
            triton.runtime.driver.set_active(NVIDIA())
            assert kernels.normalise()
        reported[fault] = sorted(code for code, _ in actions())
    return reported


def with_an_old_ptxas():
    """On sm_120 a descriptor is a tensor map, which the driver encodes or the kernel writes to its scratch memory."""
    assert all(kernels.every_kind_of_launch())
    launcher.tuples_and_descriptors()
    launcher.a_descriptor_made_by_the_kernel()
