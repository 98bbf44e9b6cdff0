"""Hooks the readers of those libraries that are imported."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from typing import Any

from worker_cache._reflection import origins, places
from worker_cache._reflection.hooks import Handler, Hooks, Place
from worker_cache._source.readers import librosa, nibabel, opencv, pillow, reader, soundfile, tifffile, torchvision
from worker_cache._source.readers.reader import Library, ReaderSource

_LIBRARIES = tuple(each.LIBRARY for each in (pillow, opencv, torchvision, tifffile, soundfile, librosa, nibabel))


class KnownReaders:
    description = "the files that it decodes"
    #: Ends the warning that there is nothing to cache.
    absence = "it decodes no file with a reader that worker_cache knows"

    def __init__(self, dataset: Any) -> None:
        self.hooks = Hooks()
        self._dataset, self._absent = dataset, _LIBRARIES
        self.refresh()  # now, so that forked workers need not each look for the places

    def refresh(self) -> None:
        """A dataset may import a library at any time."""
        for library in self._absent:
            if library.needed_by in sys.modules:
                importlib.import_module(library.module)
            module = sys.modules.get(library.module)
            if module is not None and not getattr(module.__spec__, "_initializing", False):
                self._add(library, module)
                self._absent = tuple(each for each in self._absent if each is not library)

    def _add(self, library: Library, module: types.ModuleType) -> None:
        source = ReaderSource(library.package)
        handlers: dict[str, Handler] = dict.fromkeys(library.encoders, reader.note_encoding)
        handlers |= {path: functools.partial(reader.answer, source, serve) for path, serve in library.readers.items()}
        homes = {path: home for path in handlers if (home := _place_of(module, path)) is not None}
        # A function of a module may have been imported by name, or be kept in an attribute.
        elsewhere = places.of_functions([homes[path].function() for path in homes if "." not in path], self._dataset)
        for path, home in homes.items():
            function = home.function()
            self.hooks.add(function, handlers[path], [home, *elsewhere.get(id(function), ())], library.module)


def _place_of(module: types.ModuleType, path: str) -> Place | None:
    """None if this version of the library has no such thing."""
    *holders, name = path.split(".")
    holder: Any = module
    for each in holders:
        holder = getattr(holder, each, None)
    if not hasattr(holder, name):
        return None
    place = Place(holder if isinstance(holder, type) else origins.own_dict(holder), name)
    return None if place.get() is None else place
