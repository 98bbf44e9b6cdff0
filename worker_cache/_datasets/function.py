"""The `cached` decorator."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, Generic, TypeVar, cast, overload

from worker_cache._cache.cache import Cache
from worker_cache._cache.reader import read_one
from worker_cache._cache.stats import CacheStats
from worker_cache._compat import pickles
from worker_cache._datasets.identities import manifest_for
from worker_cache._datasets.uncached import uncached_function
from worker_cache._errors import CacheError
from worker_cache._records import keys
from worker_cache._records.disk import temporary
from worker_cache._records.options import Options, PathLike, require_callable
from worker_cache._records.shared_state import SharedState
from worker_cache._source.calls.function import FunctionCalls, name_of, unbound
from worker_cache._source.calls.keys import hidden_functions, signature_of
from worker_cache._system import offsets, processes, support
from worker_cache._system.forks import ForkAware
from worker_cache._system.shared_blocks import BlockAddress
from worker_cache._validity.identity.parts import function_parts

R = TypeVar("R")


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
        self._name = name_of(function)
        self._is_method = False
        self._open: tuple[Cache, FunctionCalls] | None = None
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

    def _opened(self) -> tuple[Cache, FunctionCalls]:
        with self.mutex:
            if self._open is None:
                options = self._options
                calls = FunctionCalls(
                    self._function,
                    is_method=self._is_method,
                    is_fingerprinted=options.fingerprint is not None,
                    key=self._key,
                    files=self._files,
                )
                manifest = manifest_for("function", self._name, None, options, calls.code_watch, self._parts)
                self._open = Cache.open(options, manifest, self._function, self._shared, self._root), calls
            return self._open

    def _parts(self, generators: Container[int] | None) -> tuple[dict[str, str], bool]:
        function, fingerprint = unbound(self._function), self._options.fingerprint
        if fingerprint is None:
            return function_parts([function, self._key], generators)
        return {"fingerprint": fingerprint, **dict.fromkeys(hidden_functions(function), "decorated")}, False

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        cache, calls = self._open or self._opened()
        source, arguments = calls.keyed(args, kwargs)
        return read_one(cache, source, keys.named_key(arguments), (args, kwargs))  # type: ignore[no-any-return]

    def __set_name__(self, owner: type, name: str) -> None:
        self._is_method = isinstance(self._function, types.FunctionType)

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
        contents = self._opened()[0].contents()
        self._shared.deliver_warnings()
        return CacheStats(*self._shared.counts(), contents.entries, contents.size, False)

    def clear(self) -> None:
        """Delete this function's entries."""
        self._opened()[0].clear()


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
    A function that draws random numbers is not cached, and a warning says so.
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
