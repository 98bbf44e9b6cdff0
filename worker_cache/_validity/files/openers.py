"""The functions that open a file in native code, for which Python raises no audit event. No library is imported."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from worker_cache._reflection import hooks, places
from worker_cache._reflection.hooks import Call, Hooks
from worker_cache._reflection.reached_code import ReachedCode
from worker_cache._validity.files import listening
from worker_cache._validity.files.listening import Use


class _Opener(NamedTuple):
    #: Its first parameters. The last, or the one before `mode`, takes a path or a list of paths.
    parameters: tuple[str, ...]
    use: Use = Use.READING


#: By module, and by the path from there.
_OPENERS: dict[str, Mapping[str, _Opener]] = {
    "av": {"open": _Opener(("file", "mode"))},
    "cv2": {
        "imread": _Opener(("filename",)),
        "imreadmulti": _Opener(("filename",)),
        "imwrite": _Opener(("filename",), Use.WRITING),
        "VideoCapture.__init__": _Opener(("self", "filename")),
    },
    "h5py": {"File.__init__": _Opener(("self", "name", "mode"))},
    "rasterio": {"open": _Opener(("fp", "mode"))},
    "SimpleITK": {"ReadImage": _Opener(("fileName",))},
    "soundfile": {"SoundFile.__init__": _Opener(("self", "file", "mode"))},
    "torchvision.io.image": {"torch.ops.image.read_file": _Opener(("path",))},
}
_USE_OF_MODE = {"r": Use.READING, "rb": Use.READING, "r+": Use.UPDATING, "a": Use.UPDATING}


class Openers:
    """Hooks those that one dataset could call."""

    def __init__(self) -> None:
        self._hooks = Hooks()
        self._absent = tuple(_OPENERS)

    def hooks_for(self, root: object, code: ReachedCode) -> Hooks:
        """A dataset may import a library at any time."""
        for name in filter(sys.modules.__contains__, self._absent):
            if not getattr(getattr(sys.modules[name], "__spec__", None), "_initializing", False):
                self._add(name, root, code)
                self._absent = tuple(each for each in self._absent if each != name)
        return self._hooks

    def _add(self, name: str, root: object, code: ReachedCode) -> None:
        namespaces = [each.__globals__ for each in code.own_functions]
        for path, found in places.in_library(sys.modules[name], _OPENERS[name], root, namespaces).items():
            function = found[0].function()
            hooks.observe(function, functools.partial(_tell, _OPENERS[name][path]))
            self._hooks.add(function, None, found, name)


def import_now(module: str) -> bool:
    """Python is about to import this module. If it has openers, they must be hooked before the dataset goes on."""
    with contextlib.suppress(Exception):  # the dataset's own import raises it
        return module in _OPENERS and bool(importlib.import_module(module))
    return False


def _tell(opener: _Opener, call: Call) -> None:
    given: dict[str, Any] = {**dict(zip(opener.parameters, call.args, strict=False)), **call.kwargs}
    has_mode = opener.parameters[-1] == "mode"
    mode = given.get("mode") if has_mode else None
    use = _USE_OF_MODE.get(mode, Use.WRITING) if isinstance(mode, str) else opener.use
    files: Any = given.get(opener.parameters[-2 if has_mode else -1])
    for file in files if type(files) in (list, tuple) else [files]:
        listening.tell(file, use)
