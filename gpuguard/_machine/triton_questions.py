"""Asking an imported Triton how it assembles for a card.

Forks and post-releases each choose their ptxas in their own way, so only Triton's own functions can say. They run here
as copies whose globals start no program, which leaves Triton itself untouched.
"""

import contextlib
import functools
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple, TypedDict

_CUDA_RELEASES = [f"{major}.{minor}" for major in range(11, 17) for minor in range(10)]


class Answers(TypedDict):
    version: str
    ptxas_variable: str
    ptxas_candidates: list[str]
    ptxas_flags: list[str]
    ptx_versions: dict[str, int]  # by CUDA release; one that Triton refuses is left out


class Tool(NamedTuple):
    """A ptxas, as Triton's look-up returns it. Up to 3.3 it unpacks a pair; later it reads these attributes."""

    path: str
    version: str


class _Asked(BaseException):
    """Ends one of Triton's functions, once it has shown what it wants."""


class _Overlay:
    """A module with a few of its names replaced."""

    def __init__(self, module: object, **replaced: object) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def nvidia_backend() -> Any:
    """The class. None for Triton 2 and for other vendors' builds."""
    backend = getattr(sys.modules.get("triton.backends"), "backends", {}).get("nvidia")
    return backend and backend.compiler


def _backend_globals() -> dict[str, Any]:
    names: dict[str, Any] = nvidia_backend().parse_options.__globals__
    return names


def _copy(function: Callable[..., Any], **replaced: object) -> Callable[..., Any]:
    plain = inspect.unwrap(function)
    return FunctionType(plain.__code__, {**plain.__globals__, **replaced}, None, plain.__defaults__, plain.__closure__)


def _stop(*args: object, **kwargs: object) -> None:
    raise _Asked(*args)


def _first_request(call: Callable[[], object]) -> Any:
    """The first argument that `call` gives to `_stop`, if it gets there."""
    try:
        call()
    except _Asked as asked:
        return asked.args[0]
    return None


def _look_up(arch: int, **replaced: object) -> Any:
    names = _backend_globals()
    if "get_ptxas" not in names:
        return {**names, **replaced}["_path_to_binary"]("ptxas")
    find = _copy(names["get_ptxas"], **replaced) if replaced else names["get_ptxas"]
    return find(*[arch][: len(inspect.signature(find).parameters)])


def chosen_ptxas(arch: int) -> str | None:
    """The file that Triton takes. To find it, Triton runs each candidate, with no time limit."""
    try:
        tool = _look_up(arch)
    except RuntimeError:  # "Cannot find ptxas"
        return None
    return os.fspath(tool[0] if isinstance(tool, tuple) else tool.path)


def _search_by_knob(arch: int) -> tuple[str, list[str]]:
    """From 3.4, a descriptor of Triton's settings finds each tool."""
    knobs, tried = _backend_globals()["knobs"], list[str]()
    descriptors = SimpleNamespace(**knobs.nvidia.knob_descriptors)
    knob = _look_up(arch, knobs=_Overlay(knobs, nvidia=descriptors))
    with contextlib.suppress(RuntimeError):
        transform = _copy(type(knob).transform, NvidiaTool=SimpleNamespace(from_path=tried.append))
        transform(knob, os.environ.get(knob.key))
    return knob.key, tried


def _search_by_function(arch: int) -> tuple[str, list[str]]:
    search, tried = _backend_globals()["_path_to_binary"], list[str]()

    def print_nothing(command: list[str], **options: object) -> bytes:
        tried.append(command[0])
        return b""

    watched = _copy(search, os=_Overlay(os, environ=SimpleNamespace(get=_stop), getenv=_stop))
    variable = _first_request(lambda: _look_up(arch, _path_to_binary=watched))
    with contextlib.suppress(RuntimeError):
        runner = _Overlay(sys.modules["subprocess"], check_output=print_nothing)
        _look_up(arch, _path_to_binary=_copy(search, subprocess=runner))
    return variable or "TRITON_PTXAS_PATH", tried


def ptxas_flags(arch: int, options: Any = None) -> list[str]:
    """What Triton passes to ptxas, apart from the card and the files. `options` are a kernel's parsed ones."""
    backend = nvidia_backend()(sys.modules["triton.backends.compiler"].GPUTarget("cuda", arch, 32))
    with tempfile.TemporaryDirectory() as folder:
        make_cubin = _copy(
            type(backend).make_cubin,
            **dict.fromkeys(["get_ptxas", "_path_to_binary"], lambda *args: Tool("ptxas", "12.8")),
            subprocess=_Overlay(sys.modules["subprocess"], run=_stop),
            tempfile=_Overlay(tempfile, NamedTemporaryFile=functools.partial(tempfile.NamedTemporaryFile, dir=folder)),
        )
        arguments: tuple[Any, ...] = (backend, "", {}, options or backend.parse_options({}), arch)
        command = _first_request(lambda: make_cubin(*arguments[-len(inspect.signature(make_cubin).parameters) :]))
    words: list[str] = command.split() if isinstance(command, str) else list(command or ())
    return words[1 : next((place for place, word in enumerate(words) if word.startswith("--gpu-name")), 0)]


def ask(arch: int) -> Answers | None:
    if not nvidia_backend():
        return None
    names, ptx_versions = _backend_globals(), {}
    for cuda in _CUDA_RELEASES:
        with contextlib.suppress(RuntimeError):
            ptx_versions[cuda] = names["ptx_get_version"](cuda)
    variable, tried = (_search_by_knob if "knobs" in names else _search_by_function)(arch)
    if not tried:  # a fork that searches in some other way
        tried = [chosen_ptxas(arch) or ""]
    return Answers(
        version=sys.modules["triton"].__version__,
        ptxas_variable=variable,
        ptxas_candidates=[os.fspath(path) for path in tried if path],
        ptxas_flags=ptxas_flags(arch),
        ptx_versions=ptx_versions,
    )


def print_answers(arch: int) -> None:
    import triton  # noqa: F401

    print(json.dumps(ask(arch)))
