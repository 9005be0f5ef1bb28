"""Asking Triton's own front end for a kernel's TTIR. The differences between Triton releases end here.

It settles types, promotion and constexprs exactly as for a GPU, and needs no driver, ptxas or C compiler.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpuguard._core.state import ForkSafeLock

from ..errors import NotExecutable

_LOWERINGS = ("add_rewrite_tensor_pointer", "add_rewrite_tensor_descriptor_to_pointer")
_front_end_lock = ForkSafeLock()  # older releases fill in a kernel's hash and globals unprotected


class BoundArguments(NamedTuple):
    """A launch's arguments, bound by Triton's rules."""

    arguments: dict[str, Any]  # by parameter, defaults included
    types: list[Any]  # for each parameter "constexpr", a name such as "*fp32", or a tuple of those
    options: dict[str, Any]  # the other keywords, such as num_warps


@functools.cache
def _backend() -> Any:
    try:
        from triton.backends.compiler import GPUTarget
        from triton.compiler.compiler import make_backend
    except ImportError:
        raise NotExecutable("a Triton older than 3.1") from None
    # Whatever the card: older targets reject fp8, and newer ones keep descriptors for their hardware.
    return make_backend(GPUTarget("cuda", 89, 32))


def _call_with(function: Callable[..., Any], **available: Any) -> Any:
    """Pass those arguments that this release's version of the function takes."""
    return function(**{name: available[name] for name in inspect.signature(function).parameters if name in available})


def make_binder(kernel: Any) -> Callable[[Sequence[Any], Mapping[str, Any]], BoundArguments]:
    from triton.runtime import jit

    backend, parameters = _backend(), kernel.params
    if getattr(kernel, "is_gluon", bool)():
        raise NotExecutable("Gluon, whose kernels lay out their own registers and shared memory")
    binder = _call_with(jit.create_function_from_signature, sig=kernel.signature, kparams=parameters, backend=backend)

    def bind(args: Sequence[Any], kwargs: Mapping[str, Any]) -> BoundArguments:
        arguments, specialization, *rest = binder(*args, **kwargs)
        if len(rest) == 1:
            return BoundArguments(arguments, [kind for kind, _ in specialization], rest[0])
        # Up to 3.2 the binder lists the types of the parameters that are not declared constexpr.
        listed, types = iter(specialization), []
        for parameter, value in zip(parameters, arguments.values(), strict=True):
            kind = "constexpr" if parameter.is_constexpr else next(listed)
            is_one = isinstance(value, int) and value == 1 and value is not True and not parameter.do_not_specialize
            types.append("constexpr" if value is None or is_one else kind)
        return BoundArguments(arguments, types, rest[-1])

    return bind


def _leaves(
    types: Sequence[Any], values: Any, path: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], str, Any]]:
    """The position, type and value of each argument, and of each member of those that are tuples."""
    for index, (kind, value) in enumerate(zip(types, values, strict=True)):
        if isinstance(kind, tuple):
            yield from _leaves(kind, value, (*path, index))
        else:
            yield (*path, index), kind, value


def generate(kernel: Any, call: BoundArguments, has_gpu_limits: bool) -> str:
    """Return the TTIR in MLIR's generic form. A bug in the kernel raises what Triton raises for it."""
    from triton._C.libtriton import ir

    backend, options = _backend(), _options(kernel, call)
    with _front_end_lock:
        kernel.cache_key  # noqa: B018 (this finds the globals that the kernel uses)
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        codegen_fns = _call_with(backend.get_codegen_implementation, options=options)
        if not has_gpu_limits:
            codegen_fns["min_dot_size"] = lambda left, right: (1, 1, 1)  # a limit of tensor cores
        module = _call_with(
            _source(kernel, call).make_ir,
            target=backend.target,
            options=options,
            codegen_fns=codegen_fns,
            module_map=getattr(backend, "get_module_map", dict)(),
            context=context,
        )
        _simplify(module, context)
        # The bindings cannot ask for the generic form, but MLIR resorts to it for a module that fails verification,
        # as one does with an attribute that belongs to no dialect.
        module.set_attr("generic", ir.builder(context).get_bool_attr(True))
        text = str(module)
    # 3.1 prints NVIDIA's fp8 under the name of AMD's.
    if hasattr(options, "allow_fp8e4nv") and "fp8e4b8" not in str(call.types):
        return text.replace("f8E4M3FNUZ", "f8E4M3FN")
    return text


def _options(kernel: Any, call: BoundArguments) -> Any:
    debug = bool(call.options.get("debug") or getattr(kernel, "debug", None) or os.environ.get("TRITON_DEBUG") == "1")
    settings = {"enable_fp_fusion": False, **call.options, "debug": debug, "num_ctas": 1, "arch": "sm89"}
    if not debug:
        settings["sanitize_overflow"] = False  # its checks are only ever used by a debug build
    options = _backend().parse_options(settings)
    for name in call.options:
        if name not in vars(options):
            raise KeyError(f"Keyword argument {name} was specified but unrecognised")
    return options


def _source(kernel: Any, call: BoundArguments) -> Any:
    from triton.compiler.compiler import ASTSource

    names = list(call.arguments)
    signature = dict(zip(names, call.types, strict=True))
    found = _leaves(call.types, call.arguments.values())
    constants = {path: value for path, kind, value in found if kind == "constexpr"}
    if "constexprs" in inspect.signature(ASTSource).parameters:
        return ASTSource(kernel, signature, constants)
    variables = {name: kind for name, kind in signature.items() if kind != "constexpr"}
    return ASTSource(kernel, variables, {names[index]: value for (index,), value in constants.items()})


def _simplify(module: Any, context: Any) -> None:
    """Inline calls, lower block pointers and descriptors to plain pointers, and tidy up."""
    from triton._C.libtriton import ir, passes

    manager = ir.pass_manager(context)
    passes.common.add_inliner(manager)
    for name in _LOWERINGS:
        if hasattr(passes.ttir, name):
            getattr(passes.ttir, name)(manager)
    passes.common.add_canonicalizer(manager)
    passes.ttir.add_combine(manager)
    passes.common.add_cse(manager)
    passes.common.add_licm(manager)
    passes.common.add_cse(manager)  # again, for what has left a loop
    passes.common.add_symbol_dce(manager)
    try:
        manager.run(module)
    except TypeError:  # later releases want a name for the pipeline
        manager.run(module, "make_ttir")
