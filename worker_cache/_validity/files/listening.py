"""Hears of each file that is opened while a sample is decoded, and tells those who are listening on that thread."""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from worker_cache._compat import released
from worker_cache._records.disk.source_files import SourceFile
from worker_cache._records.sources import Sources
from worker_cache._reflection import origins
from worker_cache._system import processes
from worker_cache._validity.files.opened import Opened

T = TypeVar("T")

_LONGEST_PATH = 4096
_PACKAGE_FOLDERS = (b"/site-packages/", b"/dist-packages/", b"__pycache__/")


class Use(enum.Enum):
    READING = enum.auto()
    #: It may be written to as well, as under the default mode of `np.memmap`.
    UPDATING = enum.auto()
    WRITING = enum.auto()


class Listener(Protocol):
    def on_open(self, path: bytes, use: Use) -> None: ...

    def on_import(self, module: str) -> None: ...

    def on_hit(self, files: list[SourceFile]) -> None:
        """Another cache has answered with what it had decoded from these files."""

    def on_kept(self, files: dict[bytes, Opened]) -> None:
        """A miss inside this one may have used these files without opening them."""


#: By thread, those who are listening. There are several while one miss lies inside another.
#: Those under a negative number belong to no thread.
_listeners: dict[int, tuple[Listener, ...]] = {}
#: For each thread, whether it was started during a decode.
_is_from_a_decode: weakref.WeakKeyDictionary[threading.Thread, bool] = weakref.WeakKeyDictionary()


def present() -> tuple[Listener, ...] | None:
    """This thread's listeners. None if it is not decoding."""
    return _listeners.get(threading.get_ident())


def replace(listeners: tuple[Listener, ...] | None) -> None:
    """The caller puts back those that were `present`."""
    is_decoding = present() is not None
    for thread in threading.enumerate():
        _is_from_a_decode.setdefault(thread, is_decoding)
    if listeners is None:
        _listeners.pop(threading.get_ident(), None)
    else:
        _install_audit_hook()
        _listeners[threading.get_ident()] = listeners


def aside(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function whose reads have nothing to do with the miss around it, as those of a spot check have not."""
    outer = present()
    try:
        replace(())
        return function(*arguments)
    finally:
        replace(outer)


@contextlib.contextmanager
def to_helpers(listener: Listener) -> Iterator[None]:
    """Meanwhile it hears from the threads that help decoding, even between samples, as a stream's may read ahead."""
    _install_audit_hook()
    try:
        _listeners[-id(listener)] = (listener,)
        yield
    finally:
        _listeners.pop(-id(listener), None)


def audience() -> Sequence[Listener]:
    """Who is to hear of what this thread reads. One that decodes no sample itself may be helping one that does."""
    if not _listeners:
        return ()
    if (own := present()) is not None or not _may_be_helping(threading.current_thread()):
        return own or ()
    return [listener for listeners in list(_listeners.values()) for listener in listeners]


def _may_be_helping(thread: threading.Thread) -> bool:
    if thread is threading.main_thread() or thread.name.startswith("worker_cache"):
        return False
    return _is_from_a_decode.get(thread, True) or origins.is_in_a_pool(thread) or processes.is_helper()


def tell(file: Any, use: Use = Use.READING) -> None:
    """This thread is about to open a file. Anything but the path of a data file is passed over."""
    # What another thread writes may be the user's own edit.
    listeners = present() if use is Use.WRITING else audience()
    if listeners and isinstance(file, (str, bytes, os.PathLike)):
        with contextlib.suppress(TypeError, ValueError):  # opening it raises that too
            path = os.fsencode(file)
            for listener in listeners if _is_data(path) else ():
                listener.on_open(path, use)


def pass_on(sources: Sources, packed: bytes) -> None:
    """An entry with these sources is being served, so they are also those of any miss around this read."""
    if packed and (listeners := audience()):
        files = sources.files_in(packed) or []
        for listener in listeners:
            listener.on_hit(files)


def _is_data(path: bytes) -> bool:
    """Code is part of the identity, and so is the version of an installed package."""
    if not 0 < len(path) < _LONGEST_PATH or path.startswith(_system_folders()):
        return False
    if path.endswith(b".pyc") or any(folder in path for folder in _PACKAGE_FOLDERS):
        return False
    if not path.endswith(b".py"):
        return True
    name = os.fsdecode(path)
    return all(origins.own_dict(module).get("__file__") != name for module in list(sys.modules.values()))


@functools.cache
def _system_folders() -> tuple[bytes, ...]:
    return b"/proc/", b"/sys/", b"/etc/", os.fsencode(sysconfig.get_path("stdlib") + "/")


@functools.cache
def _install_audit_hook() -> None:
    """It cannot be removed and slows some code down, so only a process that decodes gets it."""
    _system_folders()  # finding them opens files
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _listeners:
        return
    if event == "open":
        file, mode, flags = arguments
        caller = sys._getframe().f_back
        is_our_own = mode is None and caller is not None and released.is_ours(caller.f_globals.get("__name__"))
        if not is_our_own:
            tell(file, _use_of(flags))
    elif event == "import" and arguments[1] is None:  # otherwise a native module is being loaded from that file
        for listener in present() or ():
            listener.on_import(arguments[0])
    elif event == "sqlite3.connect":
        (database,) = arguments
        is_uri = isinstance(database, str) and database.startswith("file:")
        tell(database.removeprefix("file:").partition("?")[0] if is_uri else database, Use.UPDATING)


def _use_of(flags: int) -> Use:
    if flags & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND):
        return Use.WRITING
    return Use.UPDATING if flags & os.O_RDWR else Use.READING
