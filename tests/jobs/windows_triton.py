"""triton-windows, with its real ptxas.exe and TinyCC. Kernels are compiled for a named card, and never launched."""

import _winapi
import contextlib
import os
import runpy
import struct
import subprocess
import sysconfig
from pathlib import Path

import pytest
import triton
import triton.language as tl

import gpuguard
from gpuguard._machine import ptxas
from tests.jobs import repairs_support as support
from tests.jobs import repairs_triton, windows_support
from tests.jobs.repairs_support import contents, new_folder, refused, start_job, was_repaired
from tests.jobs.repairs_triton import DRIVER, MODULE, build_module, compile_kernel, total, use_cache
from tests.jobs.windows_support import folder_of_length, limited_paths
from tests.support import overlays

a_damaged_or_stale_module_is_built_again = repairs_triton.a_damaged_or_stale_module_is_built_again


def copy(source, target):
    tl.store(target + tl.arange(0, 64), tl.load(source + tl.arange(0, 64)))


def architecture_of(kernel):
    cubin = kernel.asm["cubin"]
    assert cubin.startswith(b"\x7fELF")
    return struct.unpack_from("<B", cubin, 0x31 if cubin[8] >= 8 else 0x30)[0]  # its place depends on the ABI


def sm_120_is_unknown_to_triton_3_2():
    """Unguarded, the reduction would abort the process, so only the copy is tried that way."""
    use_cache(new_folder())
    with pytest.raises(RuntimeError, match=r"(?s)4294967295.*sm_120") as caught, gpuguard.guard(mode="off"):
        compile_kernel(copy, 120)
    assert gpuguard.diagnose(caught.value)[0].code in ("triton-too-old-for-gpu", "ptxas-too-old-for-gpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_PATH", str(overlays.ptxas("12.8").parents[1]))
        with refused("triton-too-old-for-gpu"):
            compile_kernel(total, 120)
        start_job()
        assert [architecture_of(compile_kernel(function, 120)) for function in (copy, total)] == [120, 120]
    was_repaired("triton-too-old-for-gpu")


def sm_120_is_unknown_to_an_old_ptxas():
    use_cache(new_folder())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_PTXAS.EXE_PATH", str(overlays.ptxas("12.6")))
        with pytest.raises(Exception, match="'sm_120a' is not defined"), gpuguard.guard(mode="off"):
            compile_kernel(total, 120)
        assert architecture_of(compile_kernel(total, 120)) == 120
    was_repaired("ptxas-too-old-for-gpu")


def no_console_window_opens():
    create, flags = _winapi.CreateProcess, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_winapi, "CreateProcess", lambda *args: flags.append(args[5]) or create(*args))
        ptxas._inspect.cache_clear()
        assert 120 in ptxas.inspect_ptxas(overlays.ptxas("12.8")).architectures
    assert {flag & subprocess.CREATE_NO_WINDOW for flag in flags} == {subprocess.CREATE_NO_WINDOW}


def kernel_named(name):
    source = new_folder() / "kernel.py"
    source.write_text(f"import triton.language as tl\ndef {name}(source, target):\n    tl.store(target, 1.0)\n")
    return runpy.run_path(str(source), run_name=__name__)[name]


def a_long_kernel_name_is_shortened():
    function = kernel_named("triton_red_fused" + "_native_layer_norm" * 6)
    folder = use_cache(folder_of_length(max(100, len(os.getcwd()) + 12)))
    with limited_paths():
        with pytest.raises(FileNotFoundError) as caught, gpuguard.guard(mode="off"):
            compile_kernel(function)
        assert gpuguard.diagnose(caught.value)[0].code == "path-too-long"
        first = compile_kernel(function)
        was_repaired("path-too-long")
        written = contents(use_cache(folder))
        assert compile_kernel(function).asm["cubin"] == first.asm["cubin"]
    assert (first.name, architecture_of(first)) == (function.__name__, 86)
    assert written == contents(folder) != {}
    was_repaired()  # the second compile found it


def a_deep_cache_is_left_for_a_short_one():
    for length in (160, 230):
        private = Path(os.environ["SHORT_FOLDER"], f"张 {length}")
        os.environ["LOCALAPPDATA"] = str(private)
        use_cache(folder_of_length(length))
        with limited_paths():
            repairs_triton.compiles_the_same()
        was_repaired("path-too-long")
        assert list(private.rglob("total.cubin"))


def cuda_utils_from_another_python():
    """Where the other Python's DLL is at hand, the module loads, and brings a second interpreter with it."""
    support.new_private_folder()
    use_cache(new_folder())
    source = (MODULE % "42").replace("answer", "cuda_utils")
    with pytest.MonkeyPatch.context() as patch, gpuguard.guard(mode="off"), contextlib.suppress(ImportError):
        patch.setitem(DRIVER, "libraries", ["python3", "python39"])  # TinyCC takes a name from the last
        DRIVER["compile_module_from_src"](source, "cuda_utils")
    assert DRIVER["compile_module_from_src"](source, "cuda_utils").__doc__ == "42"
    was_repaired("cache-corrupt")
    assert "another Python" in str(gpuguard.report())


def msvc_is_found_where_tinycc_is_not_bundled():
    tools, paths = windows_support.install_msvc(in_program_files=False), sysconfig.get_paths()
    use_cache(new_folder())
    triton.runtime.build.get_cc.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sysconfig, "get_paths", lambda *_, **__: paths | {"platlib": os.getcwd()})
        with pytest.raises(subprocess.CalledProcessError) as caught:  # the stand-in compiles nothing
            build_module()
    assert Path(caught.value.cmd[0]).parent == tools
    was_repaired("no-compiler")
