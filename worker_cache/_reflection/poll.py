"""A quick way to see that a set of places still hold the objects that they held."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Sized
from typing import Any


class Poll:
    """Add each place before reading it. A change in between then shows as a false alarm, which is harmless."""

    def __init__(self) -> None:
        self._sized: list[Sized] = []
        self._sizes: list[int] = []
        self._views: list[Collection[Any]] = []
        self._viewed: list[Any] = []
        self._getters: list[Callable[[], Any]] = []
        self._got: list[Any] = []
        self._probes: list[Callable[[], Any]] = []
        self._probed: list[Any] = []

    def size(self, container: Sized) -> None:
        self._sizes.append(len(container))
        self._sized.append(container)

    def items(self, view: Collection[Any]) -> None:
        """A list, or the keys or values of a dict."""
        items = list(view)
        self._sizes.append(len(items))
        self._sized.append(view)
        if items:
            self._viewed += items
            self._views.append(view)

    def same(self, getter: Callable[..., Any], *arguments: Any) -> Any:
        """The call must go on returning the same object. Returns that object."""
        self._getters.append(functools.partial(getter, *arguments))
        self._got.append(getter(*arguments))
        return self._got[-1]

    def equal(self, probe: Callable[..., Any], *arguments: Any) -> Any:
        """The call must go on returning an equal value. Returns that value."""
        self._probes.append(functools.partial(probe, *arguments))
        self._probed.append(probe(*arguments))
        return self._probed[-1]

    def include(self, other: Poll) -> None:
        """Poll the other's places too, which is quicker than polling both."""
        for name, places in vars(other).items():
            vars(self)[name] += places

    def holds(self) -> bool:
        try:
            return (
                self._sizes == list(map(len, self._sized))
                and all(map(operator.is_, itertools.chain(*self._views), self._viewed))
                and all(map(operator.is_, [get() for get in self._getters], self._got))
                and (not self._probes or self._probed == [probe() for probe in self._probes])
            )
        except (RuntimeError, LookupError, AttributeError, ValueError):  # it is being changed at this moment
            return False
