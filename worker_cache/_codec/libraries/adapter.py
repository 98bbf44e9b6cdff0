"""How one type of another library is stored."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from worker_cache._codec.classes import package_name


class Adapter(NamedTuple):
    #: The top-level package and the name of the class, or of a base of it.
    package: str
    base: str
    #: The value as plain data. It raises ValueError, with the reason, for a value that cannot be kept exactly.
    fields: Callable[[Any], Any]
    #: From the value's own class and that data, the value.
    build: Callable[[type, Any], Any]
    #: In the place of `fields` when two decodes are compared, if some of those say nothing about the sample.
    compared_fields: Callable[[Any], Any] | None = None

    def fits(self, cls: type) -> bool:
        return any(each.__name__ == self.base and package_name(each) == self.package for each in cls.__mro__)
