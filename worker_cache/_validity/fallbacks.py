"""Tells when a dataset has answered a failed read with something else, which must not be stored as that sample.

Only tracing can see an error that the dataset catches. It slows Python code down, so it is used only for misses, and
only where the dataset's code could fall back at all.
"""

from __future__ import annotations

import dataclasses
import dis
import functools
import numbers
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from worker_cache._reflection import bytecode
from worker_cache._reflection.reached_code import ReachedCode

_CONSEQUENCE = (
    "That looks like its way around a failed read, so such samples are served but not stored, "
    "and are tried again on every read."
)
_UNSEEN = "could not be watched for failed reads, as a debugger took over. Such samples are served but not stored."
_ANOTHER_SAMPLE = "read another sample in its place"
#: Code asks for these on purpose, to learn whether something exists. Any other OSError is a failed read.
_QUESTIONS = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)


def observe(decode: Callable[[Any], Any], index: Any, code: ReachedCode) -> tuple[Any, str | None]:
    """The sample, and if it is a fallback, the objection to storing it."""
    traced = _traced_code(code)
    tracer = _Tracer(traced)
    sample = tracer.run(decode, index) if traced else decode(index)
    if tracer.has_missed_events:
        return sample, _UNSEEN
    evidence = "returned None" if sample is None else tracer.evidence()
    return sample, evidence and f"{evidence}. {_CONSEQUENCE}"


def is_possible(code: ReachedCode) -> bool:
    return bool(_traced_code(code))


@functools.lru_cache(maxsize=16)
def _traced_code(code: ReachedCode) -> frozenset[CodeType]:
    """The user's functions and the methods of datasets, or nothing if none of them can fall back."""
    methods = (each for cls, functions in code.methods.items() if _is_dataset(cls) for each in functions)
    found = frozenset(function.__code__ for function in (*code.own_functions, *methods))
    return found if any(map(_can_fall_back, found)) else frozenset()


def _is_dataset(cls: type) -> bool:
    return hasattr(cls, "__getitem__") and hasattr(cls, "__len__") and not hasattr(cls, "keys")


def _can_fall_back(code: CodeType) -> bool:
    steps = list(dis.get_instructions(code))
    names = [step.opname for step in steps]
    # Each `with` block and each `except` or `finally` clause has a handler, and only the first kind calls __exit__.
    handlers = names.count("PUSH_EXC_INFO") - names.count("WITH_EXCEPT_START") + names.count("SETUP_FINALLY")
    if handlers > 0 or "suppress" in code.co_names:
        return True
    if code.co_name != "__getitem__" or code.co_argcount < 2:
        return False
    loops = any(step.opcode in (*dis.hasjrel, *dis.hasjabs) and step.argval < step.offset for step in steps)
    sets_index = any("STORE" in step.opname and step.argval == code.co_varnames[1] for step in steps)
    calls_itself = "__getitem__" in code.co_names or bytecode.uses_whole(code, code.co_varnames[0])
    return calls_itself or (loops and sets_index)


@dataclasses.dataclass
class _Call:
    code: CodeType
    first_argument: object
    #: The arguments that are integers, of which one is probably the index.
    numbers: dict[str, int]
    #: Those arguments when an error first reached this call.
    numbers_at_error: dict[str, int] | None = None
    #: What the same `__getitem__` has returned for other indices, from inside this call.
    other_samples: list[Any] = dataclasses.field(default_factory=list)


class _Tracer:
    """A thread has only one tracer, so this passes every event on to that of a debugger or a coverage tool."""

    def __init__(self, traced: frozenset[CodeType]) -> None:
        self._traced = {id(code) for code in traced}
        self._calls: list[_Call] = []
        #: The integer arguments with which a function has raised an error or returned None.
        self._failures: dict[CodeType, dict[str, int]] = {}
        #: Each error, with the last traced function that it reached.
        self._errors: dict[int, tuple[BaseException, CodeType]] = {}
        self._took_another = False
        self._other: Any = None
        self.has_missed_events = False

    def run(self, decode: Callable[[Any], Any], index: Any) -> Any:
        self._other, own = sys.gettrace(), self._on_call
        try:
            sys.settrace(own)
            return decode(index)
        finally:
            is_in_place = sys.gettrace() is own
            if is_in_place:
                sys.settrace(self._other)
            self.has_missed_events = not is_in_place or bool(self._calls)

    def _pass_on(self, other: Any, frame: FrameType, event: str, argument: Any) -> Any:
        """Returns the other tracer's function for this frame. That tracer may install itself again, or leave."""
        installed = sys.gettrace()
        for_frame = None if other is None else other(frame, event, argument)
        if sys.gettrace() is not installed:
            self._other = sys.gettrace()
            sys.settrace(installed)
        return for_frame

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        other = None if self._other is None else self._pass_on(self._other, frame, event, argument)
        if id(code) not in self._traced:
            return other
        frame.f_trace_lines = other is not None
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        self._calls.append(_Call(code, first, _numbers_in(frame)))
        return functools.partial(self._on_event, other)

    def _on_event(self, other: Any, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and not isinstance(argument[1], (StopIteration, GeneratorExit)):
            self._errors[id(argument[1])] = (argument[1], frame.f_code)
            if self._calls[-1].numbers_at_error is None and not isinstance(argument[1], KeyError):
                self._calls[-1].numbers_at_error = _numbers_in(frame)
        elif event == "return":
            self._on_return(self._calls.pop(), frame, argument)
        return functools.partial(self._on_event, self._pass_on(other, frame, event, argument) or other)

    def _on_return(self, call: _Call, frame: FrameType, result: Any) -> None:
        if result is None:
            self._failures.setdefault(call.code, call.numbers)
            return
        is_entry = call.code.co_name == "__getitem__"
        # The function has failed for the index that was asked for, and has now succeeded for another.
        failed = self._failures.get(call.code, {})
        asked = {
            number for outer in self._calls if outer.code.co_name == "__getitem__" for number in outer.numbers.values()
        }
        self._took_another |= any(
            number in asked and call.numbers.get(name) != number for name, number in failed.items()
        )
        # The index was replaced after an error.
        self._took_another |= is_entry and call.numbers_at_error not in (None, _numbers_in(frame))
        # It has returned what it gives for another index, or has asked for that after an error.
        had_error = call.numbers_at_error is not None
        self._took_another |= any(had_error or other is result for other in call.other_samples)
        for outer in self._calls if is_entry else ():
            is_same = outer.code is call.code and outer.first_argument is call.first_argument
            if is_same and outer.numbers != call.numbers and min(outer.numbers.values(), default=0) >= 0:
                outer.other_samples.append(result)

    def evidence(self) -> str | None:
        if self._took_another:
            return _ANOTHER_SAMPLE
        for error, catcher in self._errors.values():
            name = type(error).__name__
            if isinstance(error, OSError) and not (isinstance(error, _QUESTIONS) and name in catcher.co_names):
                hint = f" (if that is expected, write `except {name}`)" if isinstance(error, _QUESTIONS) else ""
                return f"caught {name}: {error}{hint}"
        return None


def _numbers_in(frame: FrameType) -> dict[str, int]:
    code = frame.f_code
    arguments: dict[str, Any] = {name: frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]}
    return {name: int(value) for name, value in arguments.items() if issubclass(type(value), numbers.Integral)}
