"""`gpuguard.guard`: a region with its own mode and, for a function, its own last resort."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Generator
from contextvars import ContextVar
from typing import Any, TypeVar, overload

from gpuguard._core import policy
from gpuguard._core.dynamo import constant, skip_frame, untraced
from gpuguard._core.policy import Mode, Scope, active_scope
from gpuguard._core.tracing import SCOPE_ATTRIBUTE, mark_if_traced

from .attempts import Attempts, Remedy, explain
from .backward import follow_scopes_into_backward
from .torchscript import resolve_names_past

_F = TypeVar("_F", bound=Callable[..., Any])

# What each open scope interrupted. It lives in the context, so threads and tasks can share one guard object.
_interrupted: ContextVar[tuple[Scope | None, ...]] = ContextVar("gpuguard_interrupted", default=())


@untraced
def _enter(name: str, mode: Mode | None) -> None:
    if not policy.settings.has_scopes:
        follow_scopes_into_backward()
    _interrupted.set((*_interrupted.get(), active_scope.get()))
    active_scope.set(Scope(name, mode).within(policy.current_scope()))


@untraced
def _leave(error: BaseException | None = None) -> None:
    try:
        if error is not None and active_scope.get():
            explain(error)
    finally:
        *earlier, outer = _interrupted.get() or (None,)  # empty if a generator is closed in another context
        _interrupted.set(tuple(earlier))
        active_scope.set(outer)


@untraced
def _name_block() -> str:
    frame = sys._getframe(3)  # past untraced's wrapper and __enter__
    return f"{frame.f_code.co_name}:{frame.f_lineno}"


class Guard:
    """What `guard(...)` returns: a decorator and a context manager."""

    @skip_frame
    def __init__(self, mode: Mode | None, fallback: Callable[..., Any] | None, retry: bool) -> None:
        self._mode, self._fallback, self._retry = mode, fallback, retry

    @skip_frame
    def __enter__(self) -> None:
        if self._fallback is not None or self._retry:
            raise TypeError("a `with` block cannot be run again: fallback= and retry= need a decorated function")
        if not mark_if_traced("a with block", self._mode):
            _enter(_name_block(), self._mode)

    @skip_frame
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not mark_if_traced("a with block", self._mode):
            _leave(error)

    def __call__(self, target: _F) -> _F:
        decorated: _F = self._decorate(target)
        return decorated

    def _decorate(self, target: Any) -> Any:
        if isinstance(target, (staticmethod, classmethod)):
            return type(target)(self._decorate(target.__func__))
        if isinstance(target, type):
            if not hasattr(target, "forward"):
                raise TypeError(f"guard needs a class with a forward method, which {target.__name__} lacks")
            target.forward = self._decorate(inspect.getattr_static(target, "forward"))
            return target
        if not callable(target) or hasattr(target, "named_parameters") or hasattr(target, "arg_names"):
            raise TypeError(
                f"guard decorates a function, a forward or a Module class, not an instance of {type(target).__name__}; "
                "call that inside `with gpuguard.guard(...):`, and give a mode as mode=..."
            )
        scope = Scope(getattr(target, "__qualname__", type(target).__name__), self._mode)
        remedy = Remedy(scope, target, self._fallback, self._retry) if self._fallback or self._retry else None
        if inspect.iscoroutinefunction(target):
            wrapper = _wrap_coroutine(target, scope, remedy)
        elif inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
            if remedy:
                raise TypeError("a generator cannot take back what it has yielded, so it has no fallback= or retry=")
            wrap = _wrap_generator if inspect.isgeneratorfunction(target) else _wrap_async_generator
            wrapper = wrap(target, scope)
        else:
            wrapper = _wrap_function(target, scope, remedy)
        functools.update_wrapper(wrapper, target)
        setattr(wrapper, SCOPE_ATTRIBUTE, scope)
        _prepare_for_torchscript()
        return wrapper


@overload
def guard(
    target: _F, /, *, mode: str | None = ..., fallback: Callable[..., Any] | None = ..., retry: bool = ...
) -> _F: ...
@overload
def guard(*, mode: str | None = ..., fallback: Callable[..., Any] | None = ..., retry: bool = ...) -> Guard: ...
@skip_frame
def guard(
    target: Any = None, /, *, mode: str | None = None, fallback: Callable[..., Any] | None = None, retry: bool = False
) -> Any:
    """Give a function, a forward, a Module class or a `with` block its own mode, and name it in events.

    After an environment failure that no inner guard could absorb, `retry=True` runs the function once more without
    compiled or fused kernels, and `fallback` is called with the same arguments. Both are then used straight away.
    """
    if fallback is not None and not callable(fallback):
        raise TypeError(f"fallback must be a function, not {type(fallback).__name__}")
    decorator = Guard(None if mode is None else _parse_mode(mode), fallback, retry)
    return decorator if target is None else decorator(target)


@constant
@skip_frame
def _prepare_for_torchscript() -> None:
    untraced(resolve_names_past)(__name__)


@constant
@skip_frame
def _parse_mode(text: str) -> Mode:
    return untraced(policy.parse_mode)(text)


def _wrap_function(function: Callable[..., Any], scope: Scope, remedy: Remedy | None) -> Callable[..., Any]:
    name, mode = scope.name, scope.mode

    # Given to torch.compile, this frame really runs and `function` is compiled. Dynamo traces it only as part of an
    # outer frame; the `try` then makes a graph break in `function` hand this frame back to Python, too.
    @skip_frame
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if mark_if_traced(name, mode):
            try:
                return function(*args, **kwargs)
            finally:
                pass
        _enter(name, mode)
        try:
            result = function(*args, **kwargs) if remedy is None else _call_with_remedy(remedy, args, kwargs)
        except BaseException as error:
            _leave(error)
            raise
        _leave()
        return result

    return guarded


@skip_frame
def _call_with_remedy(remedy: Remedy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    attempts = Attempts(remedy, args, kwargs)
    while True:
        try:
            result = attempts.target()(*args, **kwargs)
        except Exception as error:
            if not attempts.may_go_on(error):
                raise
        else:
            attempts.succeeded()
            return result


class _WhileRunning:
    """The scope, for as long as a coroutine runs or a generator is resumed."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        _enter(self._scope.name, self._scope.mode)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _leave(error)


def _wrap_coroutine(function: Callable[..., Any], scope: Scope, remedy: Remedy | None) -> Callable[..., Any]:
    async def guarded(*args: Any, **kwargs: Any) -> Any:
        with _WhileRunning(scope):
            if remedy is None:
                return await function(*args, **kwargs)
            attempts = Attempts(remedy, args, kwargs)
            while True:
                try:
                    result = attempts.target()(*args, **kwargs)
                    result = await result if inspect.isawaitable(result) else result
                except Exception as error:
                    if not attempts.may_go_on(error):
                        raise
                else:
                    attempts.succeeded()
                    return result

    return guarded


def _wrap_generator(function: Callable[..., Any], scope: Scope) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        resume, value = generator.send, None
        while True:
            try:
                with _WhileRunning(scope):
                    item = resume(value)
            except StopIteration as end:
                return end.value
            try:
                resume, value = generator.send, (yield item)
            except BaseException as error:
                resume, value = generator.throw, error

    return guarded


def _wrap_async_generator(function: Callable[..., Any], scope: Scope) -> Callable[..., Any]:
    async def guarded(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        resume, value = generator.asend, None
        while True:
            try:
                with _WhileRunning(scope):
                    item = await resume(value)
            except StopAsyncIteration:
                return
            try:
                resume, value = generator.asend, (yield item)
            except BaseException as error:
                resume, value = generator.athrow, error

    return guarded
