"""The calls that `only=` names. Each is keyed and checked as `cached` would, and all share one cache."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import types
from typing import Any, NamedTuple

from worker_cache._errors import CacheWarning
from worker_cache._records import keys
from worker_cache._reflection import hooks, origins, places
from worker_cache._reflection.hooks import Call, Hooks, Place
from worker_cache._source.calls import leftovers
from worker_cache._source.calls.encoded import Declined
from worker_cache._source.calls.function import CallSource, FunctionCalls, digest_of, name_of, unbound
from worker_cache._source.calls.sample_read import NotKept, SampleRead, Work, WorkSource
from worker_cache._torch import datasets
from worker_cache._validity.identity.parts import function_parts, value_parts
from worker_cache._validity.source import Source

_FORMS = 'a name such as "load_image" or "reader.frame", a function, a method of a class, or a list of those'
_NO_DATA = (
    "{name} returned no data, so that call is not cached. If it keeps what it loads in an object, name a call that "
    "returns it instead, or leave out only=."
)


class _Target(NamedTuple):
    function: Any
    #: The classes that it is a method of. A plain function has to be looked for.
    homes: list[Place]
    is_method: bool = False


def checked(only: Any) -> tuple[Any, ...]:
    """The argument `only=`, as a tuple."""
    names = () if only is None else tuple(only) if isinstance(only, (list, tuple)) else (only,)
    if only is not None and not names:
        raise ValueError(f"only= is empty. Give {_FORMS}, or leave it out.")
    for each in names:
        if isinstance(each, type) or not (isinstance(each, str) or callable(each)):
            raise TypeError(f"only= takes {_FORMS}, and was given {each!r}.")
    return names


def parts_of(only: tuple[Any, ...], dataset: Any, fingerprint: str | None) -> dict[str, str]:
    """The identity of the calls' cache. Only the keys have the code of what the dataset may not have opened yet."""
    targets = [(each, target) for each in only for target in _targets(each, dataset) or ()]
    functions = [target.function for each, target in targets if not (isinstance(each, str) and "." in each)]
    code = function_parts(functions, ())[0] if fingerprint is None else {"fingerprint": fingerprint}
    return {**code, "only": describe(only)}


def describe(only: tuple[Any, ...]) -> str:
    return ", ".join(each if isinstance(each, str) else name_of(each) for each in only)


def _targets(named: Any, dataset: Any, *, may_open: bool = False) -> list[_Target] | None:
    """None for a method of something that the dataset has not opened yet. Raises if there is no such call."""
    if isinstance(named, str):
        members = (
            [each for _, each in datasets.members_of(dataset)] if datasets.is_concatenation(dataset) else [dataset]
        )
        found = [_along(named, datasets.unwrap_subsets(each)[1], may_open) for each in members]
        return None if None in found else [target for targets in found for target in targets or ()]
    named = hooks.unhooked(named)
    owner = named.__self__ if inspect.ismethod(named) else _class_of(named)
    if owner is not None and hasattr(owner, name := getattr(named, "__name__", "")):
        return _methods(owner if isinstance(owner, type) else type(owner), name)
    return [_Target(_require_result(named), [])]


def _class_of(function: Any) -> type | None:
    """The class whose body defines this very function."""
    with contextlib.suppress(AttributeError, ImportError, ValueError):
        owner = pkgutil.resolve_name(f"{function.__module__}:{function.__qualname__.rpartition('.')[0]}")
        if isinstance(owner, type) and Place(owner, function.__name__).function() is function:
            return owner
    return getattr(function, "__objclass__", None)


def _along(path: str, dataset: Any, may_open: bool) -> list[_Target] | None:
    holder, (*steps, name) = dataset, path.split(".")
    for step in steps:
        _require_attribute(path, holder, step)
        # A property may open the reader, which only a process that is about to read may do.
        is_property = isinstance(inspect.getattr_static(holder, step, None), (property, functools.cached_property))
        holder = None if is_property and not may_open else getattr(holder, step)
        if holder is None:
            return None
    _require_attribute(path, holder, name)
    if name in origins.own_dict(holder) or isinstance(holder, types.ModuleType):
        if not callable(value := getattr(holder, name)):
            raise TypeError(f"only={path!r} names a {type(value).__name__}, which cannot be called.")
        return _targets(value, dataset)
    return _methods(type(holder), name)


def _require_attribute(path: str, holder: Any, name: str) -> None:
    if name not in dir(holder):
        raise ValueError(f"only={path!r}: {type(holder).__name__} has no attribute {name!r}. Give {_FORMS}.")


def _methods(cls: type, name: str) -> list[_Target]:
    targets = []
    for home in places.of_method(cls, name):
        function = home.function()
        if not callable(function) or isinstance(function, (types.MethodDescriptorType, types.WrapperDescriptorType)):
            raise TypeError(
                f"only= cannot name {cls.__name__}.{name}, which is no method written in Python. "
                "Name a function or a method that calls it."
            )
        is_method = not isinstance(home.get(), staticmethod) and hasattr(type(function), "__get__")
        targets.append(_Target(_require_result(function), [home], is_method))
    return targets


def _require_result(function: Any) -> Any:
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise TypeError(f"only= needs calls that return their result, and {name_of(function)} does not.")
    return function


class _NamedSource(WorkSource, CallSource):
    may_seed = False


class _Calls(FunctionCalls):
    source_class = _NamedSource

    def _bytes(self, name: str, value: Any) -> bytes:
        """There is no `key=` here, so any other object counts by its code and state, as a dataset does."""
        with contextlib.suppress(TypeError):
            return keys.argument_bytes(value)
        parts = value_parts(value)
        if parts is None:
            raise TypeError(f"cannot cache {self.name}: the argument {name!r} is or holds a handle or a generator.")
        return b"\xc1" + digest_of(parts)  # no value starts with this byte in msgpack


def _edited_arguments(calls: _Calls, call: Call, key: bytes) -> str | None:
    is_same = key.endswith(calls.bytes_of_arguments(call.args, call.kwargs))
    return None if is_same else "changes one of its arguments"


class NamedCalls:
    def __init__(self, only: tuple[Any, ...], dataset: Any, fingerprint: str | None, source: Source) -> None:
        """`source` is the dataset's."""
        self.hooks = Hooks()
        self.description = describe(only)
        self.absence = f"it makes no call of {self.description} that can be cached"
        self._dataset, self._fingerprint, self._source = dataset, fingerprint, source
        self._absent = only
        #: By the id of each function, its calls and the digest of its code.
        self._calls: dict[int, tuple[_Calls, bytes]] = {}

    def refresh(self) -> None:
        """A dataset may open its reader at any time."""
        for named in self._absent:
            if (targets := _targets(named, self._dataset, may_open=True)) is not None:
                elsewhere = places.of_functions([each.function for each in targets], self._dataset)
                for each in targets:
                    handler = functools.partial(self._answer, each)
                    self.hooks.add(each.function, handler, [*each.homes, *elsewhere[id(each.function)]])
                self._absent = tuple(other for other in self._absent if other is not named)

    def _answer(self, target: _Target, read: SampleRead, call: Call) -> Any:
        calls, code = self._calls.get(id(target.function)) or self._first_call(target)
        objections: list[TypeError] = []

        def serve() -> Any:
            try:
                source, arguments = hooks.unanswered(calls.keyed, call.args, call.kwargs)
            except TypeError as error:
                objections.append(error)
                raise Declined from None
            assert isinstance(source, WorkSource)
            instance = calls.instance_in(call.args, call.kwargs)
            state = origins.own_dict(instance)
            before = dict(state)

            def checked(result: Any) -> Any:
                if result is None or result is instance:
                    read.cache.warn(f"no data {calls.name}", CacheWarning, _NO_DATA.format(name=calls.name))
                    raise NotKept(result)
                written = {name for name, value in state.items() if before.get(name, state) is not value}
                evidence = self._left_on(instance, written, calls, source) or _edited_arguments(calls, call, arguments)
                if evidence is not None:
                    read.cache.decoder.note_random(source, evidence)
                return result

            key, stamp = keys.named_key(code + arguments), self._source.stamp(read.index)
            work = Work(key, call, stamp, is_unbounded=True, pack=checked)
            return read.answer(source, work, read.figures.site(calls.name))

        # This raises first if the call itself is at fault.
        result = read.handle(serve, call)
        if objections:
            reason = str(objections[0]).partition(". ")[0].removesuffix(".")
            message = f"only= {reason}. Name a call that takes paths, numbers or strings."
            read.cache.warn(f"unkeyed {calls.name}", CacheWarning, message)
        return result

    def _left_on(self, instance: Any, written: set[str], calls: _Calls, source: CallSource) -> str | None:
        """What a call has left behind that the dataset may go on with, so that a hit could not stand for it."""
        if instance is not None:
            written = written | leftovers.edited_by(unbound(calls.function))
        if written and (names := written & self._names_read_outside(source, calls.function, type(instance))):
            return f"sets `{min(names)}`, which the dataset reads"
        return None

    def _names_read_outside(self, source: CallSource, function: Any, cls: type) -> set[str]:
        inside = {*(each.__code__ for each in source.watch.code.own_functions), *leftovers.code_in(unbound(function))}
        readers = [*(each.__code__ for each in self._source.watch.code.own_functions), *leftovers.callers()]
        return leftovers.names_read_by(readers, cls, skipped=inside)

    def _first_call(self, target: _Target) -> tuple[_Calls, bytes]:
        function, is_fingerprinted = target.function, self._fingerprint is not None
        # Each entry's stamp is compared, whether or not the sample has source files.
        calls = _Calls(function, is_method=target.is_method, is_fingerprinted=is_fingerprinted, files=lambda: ())
        code = {} if is_fingerprinted else function_parts(unbound(function), calls.code_watch.generators.depended_on)[0]
        self._calls[id(function)] = calls, digest_of({**code, "name": calls.name})
        return self._calls[id(function)]
