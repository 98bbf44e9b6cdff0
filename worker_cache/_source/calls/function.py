"""The source and the key for each call of a function, whether `cached` wraps it or `only=` names it."""

from __future__ import annotations

import contextlib
import inspect
import json
import reprlib
import weakref
from collections.abc import Callable
from typing import Any

from worker_cache._records import keys
from worker_cache._reflection.hooks import Call
from worker_cache._source.calls.keys import CallKeys
from worker_cache._validity.change.watch import Watch
from worker_cache._validity.identity.parts import function_parts, instance_parts
from worker_cache._validity.source import Source


def unbound(function: Any) -> Any:
    return function.__func__ if inspect.ismethod(function) else function


def name_of(function: Any) -> str:
    return str(getattr(function, "__qualname__", type(function).__name__))


class CallSource(Source):
    """The calls of a function, or of a method on one instance. An argument is a call's `args` and `kwargs`."""

    keys_hold_state = True

    def __init__(self, function: Any, files: Callable[..., Any] | None, instance: object) -> None:
        self._function, self.name = function, name_of(function)
        self.files = None if files is None else lambda call: files(*call[0], **call[1])
        self.watch = Watch(function) if instance is None else Watch(instance, method=unbound(function))
        #: Part of every key. It is a digest of the instance's state, and of any change to what the function reads.
        self.state = b""

    def decode(self, argument: Any) -> Any:
        Call(self._function, *argument).announce()  # the function may be a native reader itself
        return self._function(*argument[0], **argument[1])

    def describe(self, argument: Any) -> str:
        shown = [
            *map(reprlib.repr, argument[0]),
            *(f"{name}={reprlib.repr(value)}" for name, value in argument[1].items()),
        ]
        return f"{self.name}({', '.join(shown)})"


class FunctionCalls:
    """Make it at the first call, because the helpers and constants further down a module do not exist before."""

    source_class: type[CallSource] = CallSource

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        is_method: bool = False,
        is_fingerprinted: bool = False,
        key: Callable[..., Any] | None = None,
        files: Callable[..., Any] | None = None,
    ) -> None:
        self.function, self.name = function, name_of(function)
        self._is_fingerprinted, self._key, self._files = is_fingerprinted, key, files
        self._calls = CallKeys(function, self.name)
        self._calls.is_method |= is_method
        self._sources: dict[int, CallSource] = {}
        self.code_watch = Watch(unbound(function))

    def keyed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[CallSource, bytes]:
        """The call's source, and all that tells it from the function's other calls. Raises TypeError."""
        arguments = self.bytes_of_arguments(args, kwargs)
        source = self._source_for(self.instance_in(args, kwargs), arguments)
        return source, source.state + arguments

    def bytes_of_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        if self._key is not None:
            named = {"key": self._key(*args, **kwargs), **self._calls.instance_value(args, kwargs)}
        else:
            named = self._calls.values_in(args, kwargs)
        return b"".join(self._bytes(name, value) for name, value in named.items())

    def instance_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if self._calls.is_method:
            return self._calls.instance_in(args, kwargs)
        return self.function.__self__ if inspect.ismethod(self.function) else None

    def _bytes(self, name: str, value: Any) -> bytes:
        try:
            return keys.argument_bytes(value)
        except TypeError as error:
            what = "the result of key=" if self._key is not None else f"the argument {name!r}"
            raise TypeError(
                f"cannot cache {self.name}: {what} is or holds a {error}, which cannot be part of a key. "
                "Pass key=, a function of the same arguments that returns numbers, strings, paths or tuples of them."
            ) from None

    def _source_for(self, instance: object, arguments: bytes) -> CallSource:
        """Instances in the same state share entries. When something that the code reads changes, it gets new ones."""
        source = self._sources.get(id(instance))
        if source is not None and not source.watch.state([arguments]).changes:
            return source
        fresh = self.source_class(self.function, self._files, instance)
        fresh.state = self._state_of(instance, has_changed=source is not None)
        if source is None:
            with contextlib.suppress(TypeError):  # an instance without weak references is kept alive by its watch
                weakref.finalize(instance, self._sources.pop, id(instance), None).atexit = False
        self._sources[id(instance)] = fresh
        return fresh

    def _state_of(self, instance: object, *, has_changed: bool) -> bytes:
        # The cache's identity, or its fingerprint, stands for the code and its globals as they were at the first call.
        changes = (self.code_watch.exact_state() if has_changed else self.code_watch.state([b""])).changes
        prefix = changes.to_bytes(8, "little") if changes else b""
        if self._is_fingerprinted and (instance is None or self._key is not None):
            return prefix
        if instance is None:
            return digest_of(function_parts(self.function, None)[0]) if changes else b""
        parts, has_nameless_handle = instance_parts(instance, unbound(self.function))
        if has_nameless_handle and self._key is None:
            raise TypeError(
                f"cannot cache {self.name}: it reads an open handle, and nothing tells one {type(instance).__name__} "
                "from another. Keep the handle's path in an attribute, or pass key= with the path in it."
            )
        if self._is_fingerprinted:
            parts = {label: value for label, value in parts.items() if label.startswith(("attribute ", "contents"))}
        return (prefix if self._is_fingerprinted else b"") + digest_of(parts)


def digest_of(parts: dict[str, str]) -> bytes:
    return keys.named_key(json.dumps(parts, sort_keys=True).encode())
