"""The patches that really go in, and what they do with an argument that a later release adds."""

import functools
import importlib
import inspect
from pathlib import Path

import gpuguard
from gpuguard._core import patching
from gpuguard._core.patches import Patches
from gpuguard._integrations import INTEGRATIONS, drift

PACKAGE = str(Path(gpuguard.__file__).parent)
FIXED_BY_PYTHON = ("__getattr__", "__setattr__")


def takes_any_arguments(code):
    """`*args, **kwargs`, after at most a positional-only `self`."""
    is_open = code.co_flags & inspect.CO_VARARGS and code.co_flags & inspect.CO_VARKEYWORDS
    return is_open and code.co_argcount == code.co_posonlyargcount <= 1 and not code.co_kwonlyargcount


def our_layers(function):
    """A wrapper may itself be wrapped, as by `untraced`."""
    function = getattr(function, "__func__", function)
    while inspect.isfunction(function) and function.__code__.co_filename.startswith(PACKAGE):
        yield function.__code__
        function = getattr(function, "__wrapped__", None)


def patch_everything():
    """A patch whose name has moved raises."""
    wrappers, add = set(), Patches.add

    def recording(patches, owner, name, replacement):
        if callable(getattr(owner, name, None)) and name not in FIXED_BY_PYTHON:
            wrappers.update(our_layers(replacement))
        add(patches, owner, name, replacement)

    gpuguard.uninstall()
    Patches.add = recording
    gpuguard.install()
    for integration in INTEGRATIONS:
        for point in drift._expected(integration):
            importlib.import_module(point.target.removesuffix(".*"))
    with gpuguard.guard():
        pass
    restating = [f"{code.co_filename}:{code.co_firstlineno}" for code in wrappers if not takes_any_arguments(code)]
    patched = {f"{entry.site}: {name}" for entry, patches in patching._applied.items() for name in patches.names}
    return {"patched": sorted(patched), "restating a signature": sorted(restating)}


def with_a_new_keyword_everywhere():
    """Each wrapped function gains a keyword, which each of its callers passes. Return who got it, and who did not."""
    received, lost, wrap = set(), set(), Patches.wrap

    def wrap_newer_release(patches, owner, name, make):
        def between_caller_and_function(original):
            function = getattr(original, "__func__", original)
            kind = type(original) if isinstance(original, classmethod | staticmethod) else lambda plain: plain

            @functools.wraps(function)
            def newer(*args, added_later=False, **kwargs):
                (received if added_later else lost).add(function.__qualname__)
                return function(*args, **kwargs)

            ours = make(kind(newer))
            guarded = getattr(ours, "__func__", ours)
            return kind(functools.wraps(function)(lambda *args, **kwargs: guarded(*args, added_later=True, **kwargs)))

        wrap(patches, owner, name, make if name in FIXED_BY_PYTHON else between_caller_and_function)

    gpuguard.uninstall()
    Patches.wrap = wrap_newer_release
    gpuguard.install()
    from tests.jobs.production import healthy_calls

    for call in healthy_calls().values():
        call()
    return sorted(received), sorted(lost)
