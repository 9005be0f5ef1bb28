"""Triton's real cache and builds. Compiling for a named card needs neither a card nor torch, so Wine runs these too."""

import errno
import functools
import inspect
import itertools
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import gpuguard
from tests.jobs import repairs_support as support
from tests.jobs.repairs_support import contents, failing, new_folder, refused, spoil, start_job, was_repaired

MODULE = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "answer", "%s", -1, NULL};
PyMODINIT_FUNC PyInit_answer(void) { return PyModule_Create(&definition); }
"""
DRIVER = triton.backends.backends["nvidia"].driver.__init__.__globals__


def total(source, target):
    tl.store(target, tl.sum(tl.load(source + tl.arange(0, 64)), 0))


def compile_kernel(function=total, arch=86, **options):
    source = ASTSource(triton.jit(function), {"source": "*fp32", "target": "*fp32"})
    return triton.compile(source, GPUTarget("cuda", arch, 32), options)


def build_module(text="42", name="answer"):
    """Through the function that builds `cuda_utils` and the launchers. Return what the module says."""
    if "compile_module_from_src" in DRIVER:
        return DRIVER["compile_module_from_src"](MODULE % text, name).__doc__
    Path("answer.c").write_text(MODULE % text)
    return DRIVER["compile_module_from_file"]("answer.c", name).__doc__


def use_cache(folder):
    start_job(TRITON_CACHE_DIR=folder)
    return Path(folder)


FIRST_CACHE = use_cache(new_folder())
CUBIN = compile_kernel().asm["cubin"]


def filled_cache():
    """A new cache that holds the kernel. Copying is quicker than compiling."""
    folder = shutil.copytree(FIRST_CACHE, new_folder(), dirs_exist_ok=True)
    spoil(folder, "__grp__*", lambda index: index.replace(FIRST_CACHE.name.encode(), folder.name.encode()))
    return use_cache(folder)


def compiles_the_same():
    assert compile_kernel().asm["cubin"] == CUBIN


def a_sound_cache_is_left_in_peace():
    private, folder = support.new_private_folder(), filled_cache()
    before = contents(folder)
    with gpuguard.guard(mode="strict"):
        compiles_the_same()
        assert contents(folder) == before
        assert build_module() == build_module() == "42"
    was_repaired()
    assert (os.environ["TRITON_CACHE_DIR"], private.exists()) == (str(folder), False)


def each_damaged_file_is_stepped_round():
    support.new_private_folder()
    damage = [*itertools.product(["total.json", "*.cubin", "*.ptx"], support.SPOILERS), ("*.ttir", "replaced")]
    damage += [("total.json", lambda _: b"{}"), ("__grp__*", lambda _: b"[]"), ("*.cubin", lambda code: code[:-1])]
    if "except" not in inspect.getsource(triton.runtime.cache.FileCacheManager.get_group):  # else Triton copes
        damage += [("__grp__*", "halved"), ("__grp__*", lambda index: index.replace(b'.cubin",', b'.gone",'))]
    for pattern, how in damage:
        folder = filled_cache()
        spoil(folder, pattern, how)
        before = contents(folder)
        compiles_the_same()
        was_repaired("cache-corrupt")
        assert contents(folder) == before, (pattern, how)


def the_private_cache_mends_itself():
    private = support.new_private_folder()
    for _ in range(2):
        spoil(filled_cache(), "*.cubin", "halved")
        compiles_the_same()
        spoil(private, "*.cubin", "zeroed")
    assert sys.platform == "win32" or stat.S_IMODE(private.stat().st_mode) == 0o700


def sound_entries_still_serve_after_a_move():
    private, folder = support.new_private_folder(), filled_cache()
    spoil(folder, "*.ttir", lambda text: text + b"// from the user's cache")
    known = set(folder.iterdir())
    compile_kernel(num_warps=1)
    spoil(*set(folder.iterdir()) - known, "*.cubin", "halved")
    compile_kernel(num_warps=1)
    assert compile_kernel().asm["ttir"].endswith("// from the user's cache")
    assert len(list(private.rglob("*.cubin"))) == 2


def strict_mode_changes_nothing():
    private, folder = support.new_private_folder(), filled_cache()
    spoil(folder, "total.json", "halved")
    with refused("cache-corrupt"):
        compile_kernel()
    assert os.environ["TRITON_CACHE_DIR"] == str(folder)
    use_cache(Path(__file__, "cache"))
    with refused("cache-unusable"):
        compile_kernel()
    assert not private.exists()


def switched_off_the_original_error_surfaces():
    spoil(filled_cache(), "total.json", "halved")
    with pytest.raises(ValueError, match="line 1 column"), gpuguard.guard(mode="off"):
        compile_kernel()
    was_repaired()


def a_cache_that_cannot_be_created():
    support.new_private_folder()
    for folder in (Path(__file__, "cache"), Path(__file__)):
        use_cache(folder)
        compiles_the_same()
        was_repaired("cache-unusable")


def a_cache_named_from_python():
    if knobs := getattr(triton, "knobs", None):
        start_job()
        with knobs.cache.scope():
            knobs.cache.dir = os.path.join(__file__, "cache")
            compiles_the_same()
        was_repaired("cache-unusable")


def a_race_is_waited_out():
    support.new_private_folder()
    errors = [OSError(errno.EBUSY, "busy"), OSError(errno.EEXIST, "Cannot create a file", "a", 183, "b")]
    folder = use_cache(new_folder())
    with failing("os.rename", lambda *_: errors and errors.pop()):
        compiles_the_same()
    was_repaired("cache-race")
    assert list(folder.rglob("*.cubin"))

    reads = itertools.count()  # our own check reads it first, and then Triton
    start_job()
    with failing("open", lambda path, *_: str(path).endswith(".cubin") and next(reads) == 1 and stale_handle(path)):
        compiles_the_same()
    was_repaired("cache-race")


def stale_handle(path):
    return OSError(errno.ESTALE, "Stale file handle", str(path))


def a_race_that_never_ends_gets_a_folder_of_its_own():
    private, folder = support.new_private_folder(), use_cache(new_folder())
    with failing("os.rename", lambda path, *_: str(folder) in path and stale_handle(path)):
        compiles_the_same()
    was_repaired("cache-race")
    assert list(private.glob("gpuguard-*/*/*/total.cubin"))


def other_errors_pass():
    use_cache(new_folder())
    with pytest.raises(OSError, match="Too many"), failing("os.rename", lambda *_: OSError(errno.EMFILE, "Too many")):
        compile_kernel()
    was_repaired()


def a_name_too_long_for_the_file_system():
    folder = use_cache(new_folder())
    manager, name = triton.runtime.cache.get_cache_manager("00" * 32), "k" * 300
    manager.put_group(f"{name}.json", {f"{name}.txt": manager.put("text", f"{name}.txt")})
    was_repaired("path-too-long")
    found = Path(manager.get_group(f"{name}.json")[f"{name}.txt"])
    assert (found.read_text(), found.suffix, found.parent.parent) == ("text", ".txt", folder)


@functools.cache
def built_cache(text):
    folder = use_cache(new_folder())
    assert build_module(text) == text
    return folder


def a_damaged_or_stale_module_is_built_again():
    support.new_private_folder()
    damage = ["halved", "zeroed" if sys.platform == "linux" else "emptied", "replaced"]
    if not hasattr(triton, "knobs"):  # later releases build again by themselves
        needed = b"PyModule_Create2" if sys.platform == "linux" else b"python3.dll"
        damage.append(lambda image: image.replace(needed, b"x" + needed[1:]))
    for how in damage:
        folder = use_cache(shutil.copytree(built_cache("old"), new_folder(), dirs_exist_ok=True))
        spoil(folder, "answer.*", how)
        before = contents(folder)
        assert build_module("old") == "old"
        was_repaired("cache-corrupt")
        assert contents(folder) == before


def cuda_utils_from_another_python():
    """Up to 3.2 its name is the same under every Python. The edit is what the headers of 3.13 lead to."""
    support.new_private_folder()
    ours, theirs = b"_PyArg_ParseTuple_SizeT", b"PyArg_ParseTuple"
    build_cuda_utils()
    folder = use_cache(shutil.copytree(os.environ["TRITON_CACHE_DIR"], new_folder(), dirs_exist_ok=True))
    spoil(folder, "cuda_utils.*", lambda image: image.replace(ours, theirs.ljust(len(ours), b"\0")))
    with pytest.raises(TypeError, match="integer"):  # and not SystemError, for the format's '#'
        DRIVER["CudaUtils"]().load_binary("kernel", b"", None, None)
    was_repaired("cache-corrupt")


def another_librarys_files_are_served():
    use_cache(new_folder())
    manager = triton.runtime.cache.get_cache_manager("00" * 32)
    for name, content in (("timings.json", "[1, 2]"), ("empty.bin", b"")):
        assert manager.put(content, name) == manager.get_file(name)
    was_repaired()


def a_module_that_never_loads_is_not_the_caches_fault():
    use_cache(new_folder())
    with pytest.raises(ImportError, match="PyInit_other"):
        build_module(name="other")
    was_repaired()


def a_read_only_cache_serves_until_a_kernel_is_new():
    support.new_private_folder()
    folder = use_cache(support.mount())
    compile_kernel()
    support.mount(support.READ_ONLY, again=folder)
    compiles_the_same()
    was_repaired()
    assert compile_kernel(num_warps=1).metadata.num_warps == 1
    was_repaired("cache-unusable")


def a_full_cache():
    support.new_private_folder()
    use_cache(support.mount(size="8k"))
    compiles_the_same()
    was_repaired("cache-unusable")


def a_noexec_cache_and_home():
    os.environ["XDG_CACHE_HOME"], os.environ["HOME"] = str(support.mount(support.NOEXEC)), str(new_folder())
    use_cache(support.mount(support.NOEXEC))
    assert build_module() == "42"
    was_repaired("cache-unusable")
    assert os.environ["TRITON_CACHE_DIR"].startswith(os.environ["HOME"])


def build_cuda_utils():
    for name in ("libcuda_dirs", "library_dirs"):
        inspect.unwrap(DRIVER[name], stop=lambda function: hasattr(function, "cache_clear")).cache_clear()
    use_cache(new_folder())
    assert DRIVER["CudaUtils"]().get_device_properties(0)["multiprocessor_count"] == 128


def libcuda_is_not_where_triton_looks():
    support.new_private_folder()
    del os.environ["TRITON_LIBCUDA_PATH"], os.environ["LD_LIBRARY_PATH"]
    with refused("libcuda-not-found"):
        build_cuda_utils()
    build_cuda_utils()
    was_repaired("libcuda-not-found")


def libcuda_is_something_else():
    folder = os.environ["TRITON_LIBCUDA_PATH"] = str(new_folder())
    for name in ("libcuda.so", "libcuda.so.1"):
        Path(folder, name).touch()
    build_cuda_utils()
    was_repaired("libcuda-not-found")
