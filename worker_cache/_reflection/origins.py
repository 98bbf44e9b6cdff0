"""Tells the user's own code from installed packages, and data from handles."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.util
import io
import os
import re
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from worker_cache._codec.classes import MAIN, package_name

_SERVICE_PACKAGES = {
    *("_ctypes", "tempfile", "logging", "loguru", "structlog", "tqdm"),
    *("threading", "_thread", "multiprocessing", "concurrent", "asyncio", "queue", "_queue", "subprocess", "filelock"),
}
_HANDLE_PACKAGES = {*_SERVICE_PACKAGES, "socket", "_socket", "sqlite3", "mmap", "weakref", "zipfile", "tarfile", "h5py"}


@functools.lru_cache(maxsize=4096)
def _is_installed_file(file: str, top: str) -> bool:
    if "/site-packages/" in file or "/dist-packages/" in file or file.startswith(sysconfig.get_path("stdlib") + "/"):
        return True
    # Anywhere else, as after `pip install --target`, an installer leaves a list of its files beside the package.
    path = Path(file)
    return any(each.name in _installed_in(each.parent) for each in (path, *path.parents) if each.stem == top)


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    names: set[str] = set()
    with contextlib.suppress(OSError):
        for listing in folder.glob("*.dist-info/RECORD"):
            names.update(re.findall(r"^[^/,\n]+", listing.read_text(errors="replace"), re.MULTILINE))
    return names


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether a module, given by its globals, is the user's own."""
    name = str(namespace.get("__name__") or "__main__")
    top = name.partition(".")[0]
    if name in MAIN or top == "worker_cache":
        return name in MAIN
    file = namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None)
    if isinstance(file, str) and file.startswith("/"):
        return not _is_installed_file(file, top)
    if top != name and top in sys.modules:
        return is_users(vars(sys.modules[top]))
    return top not in sys.stdlib_module_names


def is_users_class(cls: type) -> bool:
    return is_users(getattr(sys.modules.get(cls.__module__), "__dict__", None) or {"__name__": cls.__module__})


def installed_base(cls: type) -> type:
    """The nearest of a class and its bases that is not the user's own."""
    return next(base for base in cls.__mro__ if not is_users_class(base))


def is_from(value: object, package: str) -> bool:
    return any(package_name(base) == package for base in type(value).__mro__)


def is_users_package(top: str) -> bool:
    """The same question for a top-level module that may not be imported yet. False if there is none."""
    if top in sys.modules:
        return is_users(vars(sys.modules[top]))
    spec = importlib.util.find_spec(top)
    if spec is None:
        return False
    return is_users({"__name__": top, "__file__": spec.origin, "__path__": spec.submodule_search_locations})


def is_users_only_thread() -> bool:
    """Whether every other thread does a library's chores, such as drawing a progress bar or writing a log."""
    return not users_other_threads()


def users_other_threads() -> list[threading.Thread]:
    if threading.active_count() == 1:
        return []
    return [each for each in threading.enumerate() if each is not threading.current_thread() and not _does_chores(each)]


def is_in_a_pool(thread: threading.Thread) -> bool:
    return _module_of(thread).startswith(("concurrent.", "multiprocessing.pool"))


def _module_of(thread: threading.Thread) -> str:
    return str(getattr(getattr(thread, "_target", None) or type(thread), "__module__", None))


def _does_chores(thread: threading.Thread) -> bool:
    module = _module_of(thread)
    runs_anything = module.startswith(("threading", "concurrent.", "multiprocessing.pool", "asyncio.", "functools"))
    return not runs_anything and module in sys.modules and not is_users(vars(sys.modules[module]))


def loaded_version(top: str) -> str | None:
    """The version of an imported package. None for Python's own library, and for ours, whose releases share caches."""
    version = getattr(sys.modules.get(top), "__dict__", {}).get("__version__")
    return str(version) if isinstance(version, str) and _has_version(top) else installed_version(top)


def _has_version(top: str) -> bool:
    return top not in sys.stdlib_module_names and top != "worker_cache"


@functools.cache
def installed_version(top: str) -> str | None:
    """The version of a package, without importing it."""
    if not top or not _has_version(top):
        return None
    try:
        return importlib.metadata.version(top)
    except importlib.metadata.PackageNotFoundError:
        return " ".join(sorted(map(importlib.metadata.version, set(_distributions().get(top, ()))))) or None


_distributions = functools.cache(importlib.metadata.packages_distributions)


def is_handle(value: object) -> bool:
    """Whether this is a process's means of working, such as a logger, a lock or an open file, rather than data."""
    cls: Any = type(value)
    return _is_handle_class(cls) or is_sealed(value)


def is_sealed(value: object) -> bool:
    """Whether it answers no question at all, as a proxy with nothing behind it. Even `isinstance` would raise."""
    try:
        return value.__class__ is None
    except Exception:
        return True


@functools.lru_cache(maxsize=1024)
def _is_handle_class(cls: type) -> bool:
    if issubclass(cls, (io.BytesIO, io.StringIO, tuple)) or cls.__name__ in ("ZipInfo", "TarInfo"):
        return False
    if issubclass(cls, (io.IOBase, NpzFile)) or (
        cls.__module__ in ("builtins", "itertools") and issubclass(cls, Iterator)
    ):
        return True
    return any(package_name(base) in _HANDLE_PACKAGES for base in cls.__mro__)


def is_service(value: object) -> bool:
    """Whether a handle is of a kind that no sample is read from, such as a lock, a logger or a file being written."""
    if is_sealed(value):
        return True
    if isinstance(value, io.IOBase):
        return value.closed or not value.readable()
    return any(package_name(base) in _SERVICE_PACKAGES for base in type(value).__mro__)


def file_behind(value: Any) -> str | None:
    """What an open file, archive, HDF5 object, raster or database reads, if it says."""
    package = package_name(type(value))
    with contextlib.suppress(Exception):
        if package == "h5py":
            return f"{value.file.filename}:{value.name}"
        if isinstance(value, NpzFile):
            return file_behind(value.zip)
        if package == "sqlite3":
            return str(value.execute("PRAGMA database_list").fetchone()[2]) or None
        if package in ("lmdb", "builtins") and type(value).__name__ == "Environment":
            return str(value.path())
        if package in ("_io", "gzip", "zipfile", "tarfile", "rasterio", "soundfile", "av"):
            name = getattr(value, "filename", None) or value.name
            return os.fspath(name) if isinstance(name, (str, os.PathLike)) else None
    return None


def data_file_of(value: Any) -> str | None:
    """The path of the file that a handle or a memory map reads, unless it is there to be written, as a log is."""
    with contextlib.suppress(Exception):
        if isinstance(value, np.memmap):
            return os.fspath(value.filename) if value.filename and value.mode != "w+" else None
        name = file_behind(value)
        if name is not None and is_from(value, "h5py"):
            return str(value.file.filename)
        if name is not None and os.path.isdir(name):
            return os.path.join(name, "data.mdb")
        mode = name and getattr(value, "mode", None)
        return None if isinstance(mode, str) and not mode.startswith("r") else name
    return None


def own_dict(value: object) -> Mapping[str, Any]:
    """An object's `__dict__`, without troubling its `__getattr__`."""
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except (AttributeError, TypeError):
        return {}


def functions_in(member: object) -> list[Any]:
    """The functions behind a member of a class: a method, a property or a decorated form of one."""
    if isinstance(member, property):
        return [function for function in (member.fget,) if function is not None]
    if isinstance(member, (staticmethod, classmethod)):
        return [member.__func__]
    if isinstance(member, functools.cached_property):
        return [member.func]
    if isinstance(member, functools.singledispatchmethod):
        return list(member.dispatcher.registry.values())
    if isinstance(member, types.FunctionType) or "__wrapped__" in own_dict(member):
        return [member]
    return []


def is_memoized(function: object) -> bool:
    return "cache_parameters" in own_dict(function) and hasattr(function, "cache_info")


def closure_values(function: types.FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            values.append(None)
    return values
