"""The `cached` decorator."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import json
import reprlib
import sys
import types
import weakref
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, Generic, TypeVar, cast, overload

from worker_cache._cache.cache import Cache
from worker_cache._cache.reader import read_one
from worker_cache._cache.stats import CacheStats
from worker_cache._compat import pickles
from worker_cache._datasets.call_keys import CallKeys, hidden_functions, signature_of
from worker_cache._datasets.identities import manifest_for
from worker_cache._datasets.uncached import uncached_function
from worker_cache._errors import CacheError
from worker_cache._records import keys
from worker_cache._records.disk import temporary
from worker_cache._records.options import Options, PathLike, require_callable
from worker_cache._records.shared_state import SharedState
from worker_cache._system import offsets, processes, support
from worker_cache._system.forks import ForkAware
from worker_cache._system.shared_blocks import BlockAddress
from worker_cache._validity.change.watch import Watch
from worker_cache._validity.identity.parts import function_parts, instance_parts
from worker_cache._validity.source import Source

R = TypeVar("R")
Call = tuple[tuple[Any, ...], dict[str, Any]]


def _unbound(function: Any) -> Any:
    return function.__func__ if inspect.ismethod(function) else function


class _CallSource(Source):
    """The calls of a function, or of a method on one instance."""

    cure = "out of it, to run on its result."
    keys_hold_state = True

    def __init__(self, function: Any, name: str, files: Callable[..., Any] | None, instance: object) -> None:
        self._function, self.name = function, name
        self.files = None if files is None else lambda call: files(*call[0], **call[1])
        self.watch = Watch(function) if instance is None else Watch(instance, method=_unbound(function))
        #: Part of every key. It is a digest of the instance's state, and of any change to what the function reads.
        self.state = b""

    def decode(self, argument: Call) -> Any:
        return self._function(*argument[0], **argument[1])

    def describe(self, argument: Call) -> str:
        shown = [
            *map(reprlib.repr, argument[0]),
            *(f"{name}={reprlib.repr(value)}" for name, value in argument[1].items()),
        ]
        return f"{self.name}({', '.join(shown)})"


class CachedFunction(ForkAware, Generic[R]):
    """What `cached` returns. Call it as the function, or use it as a method."""

    def __init__(
        self,
        function: Callable[..., R],
        options: Options,
        key: Callable[..., Any] | None,
        files: Callable[..., Any] | None,
        origin: tuple[BlockAddress, Path] | None = None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__()
        self._function, self._options, self._key, self._files = function, options, key, files
        self._name: str = str(getattr(function, "__qualname__", type(function).__name__))
        self._calls = CallKeys(function, self._name)
        self._sources: dict[int, _CallSource] = {}
        self._cache: Cache | None = None
        self._code_watch: Watch | None = None
        # From now on, because the first call may well be made in a forked worker.
        self._offsets = offsets.separate_offsets()
        # A spawned worker runs the decorator again, and finds the parent's run and temporary folder by this label.
        code = getattr(inspect.unwrap(function), "__code__", None)
        place = code and (Path(code.co_filename).name, code.co_firstlineno)
        label = hashlib.blake2b(ascii((self._name, place, options)).encode(), digest_size=8).hexdigest()
        number = int(label[:15], 16) | 1
        if origin is not None and pickles.is_joinable(origin[0]):
            joined = SharedState.join(origin[0])
        else:
            joined = SharedState.find_in_ancestors(number) if processes.is_helper() else None
        self._shared = joined or SharedState.start(number)
        self._root = options.cache_dir or (origin[1] if origin and joined else temporary.directory(label))
        if options.cache_dir is None and not processes.is_helper():
            with contextlib.suppress(OSError):  # reported at the first call
                self._lease = temporary.Lease(self._root)

    def _opened(self) -> Cache:
        # Not at decoration: the helpers and constants further down its module do not exist yet.
        with self.mutex:
            if self._cache is None:
                options = self._options
                self._code_watch = Watch(_unbound(self._function))
                manifest = manifest_for("function", self._name, None, options, self._code_watch, self._parts)
                self._cache = Cache.open(options, manifest, self._function, self._shared, self._root)
            return self._cache

    def _parts(self, generators: Container[int] | None) -> tuple[dict[str, str], bool]:
        function, fingerprint = _unbound(self._function), self._options.fingerprint
        if fingerprint is None:
            return function_parts([function, self._key], generators)
        return {"fingerprint": fingerprint, **dict.fromkeys(hidden_functions(function), "decorated")}, False

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        cache = self._cache or self._opened()
        calls = self._calls
        if self._key is not None:
            named = {"key": self._key(*args, **kwargs), **calls.instance_value(args, kwargs)}
        else:
            named = calls.values_in(args, kwargs)
        arguments = b"".join(self._bytes(name, value) for name, value in named.items())
        bound_to = self._function.__self__ if inspect.ismethod(self._function) else None
        instance = calls.instance_in(args, kwargs) if calls.is_method else bound_to
        source = self._source_for(instance, arguments)
        key = keys.named_key(source.state + arguments)
        return read_one(cache, source, key, (args, kwargs))  # type: ignore[no-any-return]

    def _bytes(self, name: str, value: Any) -> bytes:
        try:
            return keys.argument_bytes(value)
        except TypeError as error:
            what = "the result of key=" if self._key is not None else f"the argument {name!r}"
            raise TypeError(
                f"cannot cache {self._name}: {what} is or holds a {error}, which cannot be part of a key. "
                "Pass key=, a function of the same arguments that returns numbers, strings, paths or tuples of them."
            ) from None

    def _source_for(self, instance: object, arguments: bytes) -> _CallSource:
        """Instances in the same state share entries. When something that the code reads changes, it gets new ones."""
        source = self._sources.get(id(instance))
        if source is not None and not source.watch.state([arguments]).changes:
            return source
        fresh = _CallSource(self._function, self._name, self._files, instance)
        fresh.state = self._state_of(instance, has_changed=source is not None)
        if source is None:
            with contextlib.suppress(TypeError):  # an instance without weak references is kept alive by its watch
                weakref.finalize(instance, self._sources.pop, id(instance), None).atexit = False
        self._sources[id(instance)] = fresh
        return fresh

    def _state_of(self, instance: object, *, has_changed: bool) -> bytes:
        # The cache's identity, or its fingerprint, stands for the code and its globals as they were at the first call.
        watch = self._code_watch
        changes = 0 if watch is None else (watch.exact_state() if has_changed else watch.state([b""])).changes
        prefix = changes.to_bytes(8, "little") if changes else b""
        fingerprinted = self._options.fingerprint is not None
        if fingerprinted and (instance is None or self._key is not None):
            return prefix
        if instance is None:
            return _digest_of(function_parts(self._function, None)[0]) if changes else b""
        parts, has_nameless_handle = instance_parts(instance, _unbound(self._function))
        if has_nameless_handle and self._key is None:
            raise TypeError(
                f"cannot cache {self._name}: it reads an open handle, and nothing tells one {type(instance).__name__} "
                "from another. Keep the handle's path in an attribute, or pass key= with the path in it."
            )
        if fingerprinted:
            parts = {label: value for label, value in parts.items() if label.startswith(("attribute ", "contents"))}
        return (prefix if fingerprinted else b"") + _digest_of(parts)

    def __set_name__(self, owner: type, name: str) -> None:
        self._calls.is_method |= isinstance(self._function, types.FunctionType)

    def __get__(self, instance: object, owner: type | None = None) -> CachedFunction[R]:
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[return-value]

    def __reduce__(self) -> str | tuple[Any, ...]:
        found: Any = sys.modules.get(getattr(self._function, "__module__", ""))
        for part in self._name.split("."):
            found = getattr(found, part, None)
        if getattr(found, "__func__", found) is self:
            return str(self._name)
        return CachedFunction, (
            self._function,
            self._options,
            self._key,
            self._files,
            (self._shared.address, self._root),
        )

    def stats(self) -> CacheStats:
        """Hits and misses in this run, over all workers, and what the cache holds. It is never `complete`."""
        contents = self._opened().contents()
        self._shared.deliver_warnings()
        return CacheStats(*self._shared.counts(), contents.entries, contents.size, False)

    def clear(self) -> None:
        """Delete this function's entries."""
        self._opened().clear()


def _digest_of(parts: dict[str, str]) -> bytes:
    return keys.named_key(json.dumps(parts, sort_keys=True).encode())


def _require_same_arguments(name: str, helper: Callable[..., Any] | None, function: Callable[..., Any]) -> None:
    parameters = signature_of(function).parameters.values()
    required = [
        each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD and each.default is each.empty
    ]
    try:
        if helper is not None:
            signature_of(helper).bind_partial(*required)
    except TypeError:
        raise TypeError(f"{name}= must take the same arguments as the function: {', '.join(required)}.") from None


@overload
def cached(cache_dir: Callable[..., R], /) -> CachedFunction[R]: ...


@overload
def cached(
    cache_dir: PathLike | None = None,
    *,
    key: Callable[..., Any] | None = None,
    backend: str = "mmap",
    max_size: int | float | str | None = None,
    compression: str | None = None,
    fingerprint: str | None = None,
    source_files: Callable[..., Any] | None = None,
    spot_check: bool = True,
    allow_pickle: bool = False,
    read_only: bool = False,
) -> Callable[[Callable[..., R]], CachedFunction[R]]: ...


def cached(
    cache_dir: Any = None,
    *,
    key: Callable[..., Any] | None = None,
    backend: str = "mmap",
    max_size: int | float | str | None = None,
    compression: str | None = None,
    fingerprint: str | None = None,
    source_files: Callable[..., Any] | None = None,
    spot_check: bool = True,
    allow_pickle: bool = False,
    read_only: bool = False,
) -> Any:
    """Cache the results of one slow function or method, for all workers, epochs and, with `cache_dir`, runs.

    Calls are told apart by their arguments, or by what `key` returns for them. For a method, the attributes of the
    instance that it uses count too. `key` and `source_files` take the function's own arguments, `self` included.
    The other arguments are those of `CachedDataset`. The result has `stats()` and `clear()`.
    """
    bare, cache_dir = (cache_dir, None) if callable(cache_dir) else (None, cache_dir)
    options = Options.checked(
        cache_dir, backend, max_size, compression, fingerprint, spot_check, allow_pickle, read_only
    )
    require_callable("key", key)
    require_callable("source_files", source_files)
    if options.cache_dir is not None and options.cache_dir.is_file():
        raise CacheError(f"cache_dir {options.cache_dir} is a file. Give a folder.")

    def decorate(function: Callable[..., R]) -> CachedFunction[R]:
        if isinstance(function, (staticmethod, classmethod, property)):
            raise TypeError(f"put @cached below @{type(function).__name__}, directly on the function.")
        if not callable(function) or inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError(
                f"cached needs a function that returns its result, and {function!r} is not one. "
                "For a stream, use CachedIterableDataset."
            )
        for name, helper in (("key", key), ("source_files", source_files)):
            _require_same_arguments(name, helper, function)
        if not support.can_cache():
            return cast("CachedFunction[R]", uncached_function(function))
        return CachedFunction(function, options, key, source_files)

    return decorate if bare is None else decorate(bare)
