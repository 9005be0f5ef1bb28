"""The C modules that Triton builds and loads: `cuda_utils`, and a launcher for each signature."""

import functools
import os
import subprocess
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.containment import contained
from gpuguard._core.ladder import Fault
from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import ModuleOf, Patches
from gpuguard._core.record import Diagnosis
from gpuguard._diagnosis import messages
from gpuguard._toolchain import cache_faults, libcuda
from gpuguard._toolchain.caches import triton as cache

from .cache_manager import rejected_modules, served_modules
from .stubs import guard_launcher, guard_stubs


def patch(triton: ModuleType, patches: Patches) -> None:
    backend = getattr(getattr(triton, "backends", None), "backends", {}).get("nvidia")
    if backend is None:
        return
    driver: Any = ModuleOf(backend.driver.__init__)
    for name in ("compile_module_from_src", "compile_module_from_file"):
        if hasattr(driver, name):
            patches.wrap(driver, name, lambda load: guard_stubs(_guard_loading(load)))
    if hasattr(driver, "CudaLauncher"):
        patches.wrap(driver.CudaLauncher, "__init__", guard_launcher)
    patches.wrap(driver if hasattr(driver, "_build") else triton.runtime.build, "_build", _guard_build)
    if sys.platform == "linux":
        patches.wrap(driver, "libcuda_dirs", _guard_search)


def _guard_loading(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        served: list[str] = []

        def attempt() -> Any:
            served.clear()
            return load(*args, **kwargs)

        token = served_modules.set(served)
        try:
            return cache.run_with_repairs(attempt, lambda error: _diagnose_loading(error, served))
        finally:
            served_modules.reset(token)

    return guarded


def _diagnose_loading(error: Exception, served: list[str]) -> Diagnosis | None:
    if not isinstance(error, ImportError) or not error.path or messages.NAMES_LIBCUDA.is_in(error):
        return None
    diagnosis = cache_faults.diagnose_text(error, error.path)
    if diagnosis is None and not os.path.exists(error.path):
        diagnosis = cache_faults.found(cache_faults.RACE, error.path, error)
    if diagnosis is None and len(error.path) >= cache_faults.MAX_PATH and sys.platform == "win32":
        diagnosis = cache_faults.found(cache_faults.TOO_LONG, error.path, error)  # the loader has its own limit
    if diagnosis is None and os.path.abspath(error.path) in map(os.path.abspath, served):
        diagnosis = cache_faults.found(cache_faults.CORRUPT, error.path, error)  # a fresh build is not stale
    if diagnosis and diagnosis.code != cache_faults.RACE:
        rejected_modules.update(served)
    return diagnosis


def _guard_build(build: Callable[..., str]) -> Callable[..., str]:
    library_dirs, libraries = Parameter(build, "library_dirs", 3), Parameter(build, "libraries", 5)

    @functools.wraps(build)
    def guarded(*args: Any, **kwargs: Any) -> str:
        if sys.platform == "linux" and policy.is_guarded("triton"):
            with contained("triton", "looking for libcuda"):
                given = library_dirs.value(args, kwargs) or []
                if folders := _folders_for_linker(given, libraries.value(args, kwargs) or []):
                    args, kwargs = library_dirs.replaced(args, kwargs, [*folders, *given])
        try:
            return build(*args, **kwargs)
        except RuntimeError as error:
            from gpuguard._toolchain import msvc

            if not messages.NO_C_COMPILER.is_in(error) or not msvc.enter("no-compiler", "triton", error):
                raise
        return build(*args, **kwargs)

    return guarded


def _folders_for_linker(folders: list[str], libraries: list[str]) -> list[str]:
    name = next((name for name in libraries if name in ("cuda", *libcuda.NAMES)), None)
    library = libcuda.loaded_libcuda() if name else None
    complaint = library and libcuda.why_link_fails(library, name, tuple(folders))
    return _link_libcuda(complaint) if complaint else []


def _link_libcuda(problem: object, cause: Exception | None = None) -> list[str]:
    from gpuguard._diagnosis.catalogue import describe

    if (library := libcuda.loaded_libcuda()) is None:
        return []
    diagnosis = describe("libcuda-not-found", libcuda=library, problem=str(problem).partition("\n")[0])
    fault = Fault(diagnosis, "triton", "building Triton's launcher", type(cause) if cause else RuntimeError)
    how = f"repaired by showing Triton the way to {library}; kernels stay compiled"
    fault.check_allowed("repair", cause, how)
    folder = libcuda.folder_of_links(library) or library.parent  # should the link fail there, our launcher stands in
    fault.record_repair(how, cause)
    return [str(folder)]


def _guard_search(search: Callable[..., list[str]]) -> Callable[..., list[str]]:
    @functools.wraps(search)
    def libcuda_dirs(*args: Any, **kwargs: Any) -> list[str]:
        try:
            return search(*args, **kwargs)
        except (AssertionError, OSError, UnicodeDecodeError, subprocess.CalledProcessError) as error:
            if policy.is_guarded("triton"):
                with contained("triton", "looking for libcuda"):
                    if folders := _link_libcuda(error, error):
                        return folders
            raise

    return libcuda_dirs
