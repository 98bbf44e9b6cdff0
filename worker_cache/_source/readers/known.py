"""Hooks the readers of those libraries that are imported."""

from __future__ import annotations

import functools
import importlib
import sys
import types
from typing import Any

from worker_cache._records.sources import Sources
from worker_cache._reflection import places
from worker_cache._reflection.hooks import Handler, Hooks
from worker_cache._source.readers import (
    librosa,
    nibabel,
    opencv,
    pillow,
    reader,
    simpleitk,
    soundfile,
    tifffile,
    torchvision,
)
from worker_cache._source.readers.reader import Library, ReaderSource

_LIBRARIES = tuple(
    each.LIBRARY for each in (pillow, opencv, torchvision, tifffile, soundfile, librosa, nibabel, simpleitk)
)


class KnownReaders:
    description = "the files that it decodes"
    #: Ends the warning that there is nothing to cache.
    absence = "it decodes no file with a reader that worker_cache knows"

    def __init__(self, dataset: Any, sources: Sources) -> None:
        self.hooks = Hooks()
        self._dataset, self._sources, self._absent = dataset, sources, _LIBRARIES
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
        source = ReaderSource(library.package, self._sources)
        handlers: dict[str, Handler] = dict.fromkeys(library.encoders, reader.note_encoding)
        handlers |= {path: functools.partial(reader.answer, source, serve) for path, serve in library.readers.items()}
        for path, found in places.in_library(module, handlers, self._dataset).items():
            self.hooks.add(found[0].function(), handlers[path], found, library.module)
