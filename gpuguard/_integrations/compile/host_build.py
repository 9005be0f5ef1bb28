"""Inductor's C++ compiler: an MSVC that is installed but not on PATH, or that speaks another language."""

import functools
import locale
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import PurePath
from types import ModuleType
from typing import Any

from gpuguard._core import policy
from gpuguard._core.ladder import Fault
from gpuguard._core.parameters import Parameter
from gpuguard._core.patches import Patches
from gpuguard._diagnosis import messages
from gpuguard._diagnosis.catalogue import describe
from gpuguard._machine import programs
from gpuguard._toolchain import msvc

# These ask the compiler what it is, and some releases read the answer as UTF-8.
_QUESTIONS = ("check_compiler_exist_windows", "_is_msvc_cl", "_is_intel_compiler")


def patch(cpp_builder: ModuleType, patches: Patches) -> None:
    def wrap(name: str, guard: Callable[[Any], Any]) -> None:
        if hasattr(cpp_builder, name):
            patches.wrap(cpp_builder, name, guard)

    wrap("_run_compile_cmd", _show_compiler_errors)
    if sys.platform == "win32":
        for name in _QUESTIONS:
            wrap(name, functools.partial(_read_any_code_page, cpp_builder, patches))
        wrap("check_compiler_exist_windows", _find_msvc)
        wrap("check_msvc_cl_language_id", _accept_any_language)


def _find_msvc(check: Callable[..., None]) -> Callable[..., None]:
    compiler_of = Parameter(check, "compiler", 0)

    @functools.wraps(check)
    def guarded(*args: Any, **kwargs: Any) -> None:
        compiler = compiler_of.value(args, kwargs)
        is_cl = compiler.lower() in ("cl", "cl.exe")
        try:
            check(*args, **kwargs)
        except RuntimeError as error:
            if not (is_cl and isinstance(error.__cause__, FileNotFoundError)):
                raise
            if not msvc.enter("no-compiler", "compile", error):
                raise
            check(*args, **kwargs)
        if PurePath(compiler).stem.lower() == "cl" and not os.environ.get("INCLUDE") and not os.environ.get("CL"):
            msvc.enter("msvc-broken", "compile")  # it would find not even <algorithm>

    return guarded


def _announce(error: Exception, how: str) -> None:
    diagnosis = describe("locale-encoding", error=error)
    Fault(diagnosis, "compile", "asking the C++ compiler what it is", type(error)).record_repair(how, error)


def _read_any_code_page(cpp_builder: ModuleType, patches: Patches, ask: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(ask)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return ask(*args, **kwargs)
        except UnicodeDecodeError as error:
            if not policy.is_guarded("compile"):
                raise
            _announce(error, "repaired by reading the compiler's output in the system's code page")
        patches.add(cpp_builder, "SUBPROCESS_DECODE_ARGS", (locale.getpreferredencoding(False), "replace"))
        return ask(*args, **kwargs)

    return guarded


def _accept_any_language(check: Callable[..., None]) -> Callable[..., None]:
    """The releases that refuse a translated MSVC already read its output without failing."""

    @functools.cache
    def refusal(*args: Any, **kwargs: Any) -> Exception | None:
        try:
            check(*args, **kwargs)
        except RuntimeError as error:
            if not messages.MSVC_NOT_IN_ENGLISH.is_in(error):
                raise
            return error.with_traceback(None)
        return None

    @functools.wraps(check)
    def guarded(*args: Any, **kwargs: Any) -> None:
        if not policy.is_guarded("compile"):
            check(*args, **kwargs)
        elif error := refusal(*args, **kwargs):
            _announce(error, "repaired by accepting the compiler in its own language; the compiled code runs")

    return guarded


def _show_compiler_errors(run: Callable[..., Any]) -> Callable[..., Any]:
    """The build has failed either way, but the error in decoding its output would hide the reason."""

    @functools.wraps(run)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        except UnicodeDecodeError as error:
            failure = error.__context__
            if not isinstance(failure, subprocess.CalledProcessError) or not policy.is_guarded("compile"):
                raise
            compile_error = sys.modules["torch._inductor.exc"].CppCompileError
            said = programs.decode(failure.output, programs.CONSOLE_ENCODING)
            raise compile_error(failure.cmd, said) from failure

    return guarded
