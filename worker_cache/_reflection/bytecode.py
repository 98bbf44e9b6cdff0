"""What a piece of code means and mentions.

This reads the bytecode that will run. Source may have been edited since the import, or may not exist at all.
"""

from __future__ import annotations

import bisect
import dataclasses
import dis
import functools
import hashlib
import inspect
import re
from types import CodeType
from typing import Any

_PADDING = {"NOP", "EXTENDED_ARG", "CACHE", "RESUME", "NOT_TAKEN"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_CALLING_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
_LOADS_VARIABLE = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF")
_ONLY_ADDS = {"append", "appendleft", "extend", "add_", "get_lock"}
_INSPECTORS = ("getattr", "hasattr", "setattr", "isinstance", "type", "id", "vars")
#: The object, the name, perhaps a default, and the call.
_LITERAL_LOOKUP = re.compile(r"(PUSH_NULL )?LOAD_\w+ (LOAD_ATTR )*LOAD_CONST (LOAD_(CONST|SMALL_INT) )?(PRE)?CALL")
_OPERANDS = ("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_DEREF")


@dataclasses.dataclass
class Summary:
    #: The same whatever the comments, docstrings, line breaks and names of local variables.
    digest: bytes = b""
    #: Attributes that are read, and strings that could name one.
    names: set[str] = dataclasses.field(default_factory=set)
    #: Globals and variables of the closure that are read.
    variables: set[str] = dataclasses.field(default_factory=set)
    #: Attributes and variables that are assigned.
    written: set[str] = dataclasses.field(default_factory=set)
    #: Those that are added to. One that is never read as well is a counter or a log.
    counted: set[str] = dataclasses.field(default_factory=set)
    #: Modules imported inside the code, with their leading dots, and the names taken from each.
    imports: list[tuple[str, tuple[str, ...]]] = dataclasses.field(default_factory=list)


@functools.lru_cache(maxsize=4096)
def summarize(code: CodeType) -> Summary:
    summary = Summary()
    summary.digest = _digest(code, summary)
    return summary


def _digest(code: CodeType, found: Summary) -> bytes:
    listing = dis.Bytecode(code)
    steps = [step for step in listing if step.opname not in _PADDING]
    # Python 3.13 joins two uses of local variables into one step, but only when they are on the same line.
    offsets = [step.offset for step in steps for _ in range(step.opname.count("_FAST") or 1)]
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
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
            variables = value if isinstance(value, tuple) else (value,)
            meaning.extend((verb, local.get(each, each)) for verb, each in zip(verbs, variables, strict=False))
        else:
            meaning.append((name, repr(value)))
            _note_use(steps, place, found)
    # A `try` leaves no instruction since Python 3.11, only a row in this table.
    handlers = {
        (covered, bisect.bisect_left(offsets, row.target))
        for row in getattr(listing, "exception_entries", ())
        for covered in range(bisect.bisect_left(offsets, row.start), bisect.bisect_left(offsets, row.end))
    }
    return hashlib.blake2b(ascii([meaning, sorted(handlers)]).encode(), digest_size=16).digest()


def _note_use(steps: list[dis.Instruction], place: int, found: Summary) -> None:
    name, value = steps[place].opname, steps[place].argval
    if name == "IMPORT_NAME":
        found.imports.append(("." * steps[place - 2].argval + value, steps[place - 1].argval or ()))
    elif name not in _LOADS_VARIABLE and name != "STORE_DEREF" and steps[place].opcode not in dis.hasname:
        return
    elif name.startswith(("STORE", "DELETE")):
        found.written.add(value)
    elif _only_adds(steps, place):
        found.counted.add(value)
    elif name not in _LOADS_VARIABLE:
        found.names.add(value)
    elif value != "getattr" or not _is_literal_lookup(steps[place + 1 : place + 9]):
        found.variables.add(value)


def _is_literal_lookup(after: list[dis.Instruction]) -> bool:
    """`getattr(x, "name")`, which is no more than `x.name`."""
    return _LITERAL_LOOKUP.match(" ".join(step.opname for step in after)) is not None


def _only_adds(steps: list[dis.Instruction], place: int) -> bool:
    """Whether this load is the `x` of `x += 1`, `x.n += 1`, `x[i] += 1` or `x.append(i)`."""

    def copies(at: int, depth: int) -> bool:
        step = steps[min(at, len(steps) - 1)]
        return (step.opname, step.arg) == ("COPY", depth) or step.opname == ("DUP_TOP", "DUP_TOP_TWO")[depth - 1]

    own, after = steps[place], steps[place + 1 : place + 4]
    if len(after) < 3:
        return False
    if own.opname == "LOAD_ATTR" and copies(place - 1, 1):
        return True
    if after[0].opname in ("LOAD_ATTR", "LOAD_METHOD") and after[0].argval in _ONLY_ADDS:
        # A module's function of that name, such as `np.append`, is no such thing, but its result is used.
        calls = (at for at in range(place + 2, len(steps) - 1) if steps[at].opname in ("CALL", "CALL_METHOD"))
        return any(steps[at + 1].opname in ("POP_TOP", "BEFORE_WITH", "SETUP_WITH") for at in list(calls)[:1])
    if copies(place + 1, 1) and after[1].opname == "LOAD_ATTR":
        return True
    if not after[0].opname.startswith(_OPERANDS):
        return False
    in_place = after[1].opname == "INPLACE_ADD" or after[1].argrepr == "+="
    return copies(place + 2, 2) or (in_place and after[2].opname.startswith("STORE") and after[2].argval == own.argval)


@functools.lru_cache(maxsize=4096)
def uses_whole(code: CodeType, variable: str) -> bool:
    """Whether a variable is used for more than its attributes, as in `x[i]`, `len(x)`, `x(i)` or `helper(x)`."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in {*_PADDING, "PUSH_NULL"}]
    kind = "LOAD_DEREF" if variable in (*code.co_cellvars, *code.co_freevars) else "LOAD_FAST"
    for before, step, after in zip([steps[0], *steps], steps, steps[1:], strict=False):
        # Python 3.13 joins two uses of local variables into one step.
        *earlier, last = step.argval if "_FAST" in step.opname and type(step.argval) is tuple else [step.argval]
        if step.opname.startswith(kind) and variable in earlier and before.argval not in _INSPECTORS:
            return True
        is_inspected = before.opname == "LOAD_GLOBAL" and before.argval in _INSPECTORS
        is_attribute = after.opname.endswith(("_ATTR", "_METHOD")) or after.opname in ("COPY", "DUP_TOP")
        if kind in step.opname and last == variable and not is_inspected and not is_attribute:
            return True
    inner = (each for each in code.co_consts if isinstance(each, CodeType) and variable in each.co_freevars)
    return any(uses_whole(each, variable) for each in inner)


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
