"""What a piece of code means and mentions.

This reads the bytecode that will run. Source may have been edited since the import, or may not exist at all.
"""

from __future__ import annotations

import bisect
import dis
import hashlib
import inspect
from types import CodeType
from typing import Any, NamedTuple

_PADDING = {"NOP", "EXTENDED_ARG", "CACHE", "RESUME", "NOT_TAKEN"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_CALLING_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE


class Summary(NamedTuple):
    #: The same whatever the comments, docstrings, line breaks and names of local variables.
    digest: bytes
    #: Attribute names, and strings that could be ones.
    names: set[str]
    globals: set[str]
    #: Modules imported inside the code, with their leading dots, and the names taken from each.
    imports: list[tuple[str, tuple[str, ...]]]


def summarize(code: CodeType) -> Summary:
    summary = Summary(b"", set(), set(), [])
    return summary._replace(digest=_digest(code, summary))


def _digest(code: CodeType, found: Summary) -> bytes:
    listing = dis.Bytecode(code)
    steps = [step for step in listing if step.opname not in _PADDING]
    offsets = [step.offset for step in steps]
    arguments = code.co_argcount + code.co_kwonlyargcount
    meaning: list[Any] = [code.co_varnames[:arguments], code.co_argcount, code.co_flags & _CALLING_FLAGS]
    local = {name: place for place, name in enumerate(code.co_varnames)}
    for place, step in enumerate(steps):
        name, value = step.opname, step.argval
        if step.opcode in _JUMPS:
            meaning.append((name, bisect.bisect_left(offsets, value)))
        elif step.opcode in dis.hasconst:
            meaning.append((name, _constant(code.co_consts[step.arg or 0], found)))
        elif "_FAST" in name:
            # Python 3.13 joins two of these into one, but only when they are on the same line.
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
            variables = value if isinstance(value, tuple) else (value,)
            meaning.extend((verb, local.get(each, each)) for verb, each in zip(verbs, variables, strict=False))
        else:
            meaning.append((name, repr(value)))
            if name in ("LOAD_GLOBAL", "LOAD_NAME"):
                found.globals.add(value)
            elif name == "IMPORT_NAME":
                found.imports.append(("." * steps[place - 2].argval + value, steps[place - 1].argval or ()))
            elif step.opcode in dis.hasname:
                found.names.add(value)
    # A `try` leaves no instruction since Python 3.11, only a row in this table.
    handlers = {
        (covered, bisect.bisect_left(offsets, row.target))
        for row in getattr(listing, "exception_entries", ())
        for covered in range(bisect.bisect_left(offsets, row.start), bisect.bisect_left(offsets, row.end))
    }
    return hashlib.blake2b(ascii([meaning, sorted(handlers)]).encode(), digest_size=16).digest()


def _constant(value: Any, found: Summary) -> Any:
    if isinstance(value, CodeType):
        return _digest(value, found)
    if isinstance(value, tuple):
        return [_constant(item, found) for item in value]
    if isinstance(value, frozenset):
        return ("set", sorted(repr(_constant(item, found)) for item in value))
    if isinstance(value, str) and value.isidentifier():
        found.names.add(value)
    return hex(value) if type(value) is int else repr(value)
