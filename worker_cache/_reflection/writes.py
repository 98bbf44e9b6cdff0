"""Which attributes and variables a function writes to, found by following its bytecode with a stack of names."""

from __future__ import annotations

import dis
import functools
from types import CodeType

#: A variable and the attributes that lead on from it. An item of a container has the container's chain.
#: The variable is SELF, the name of a global, or that of a variable of the closure in angle brackets.
Chain = tuple[str, ...]
SELF = ""

_EDITING_METHODS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "put", "move_to_end"),
    *("pop", "popitem", "popleft", "remove", "discard", "clear", "sort", "reverse", "fill"),
}
_LEAVES_THE_TOP = ("POP_", "JUMP", "RETURN", "DELETE_", "STORE_", "END_", "SETUP_", "LIST_APPEND", "MAP_ADD", "SET_ADD")
_IDLE = ("NOP", "RESUME", "EXTENDED_ARG", "NOT_TAKEN", "KW_NAMES", "GET_ITER", "CACHE")
#: The steps that write, and how many keys or bounds each has on the stack above its target.
_KEYS = {"STORE_ATTR": 0, "STORE_SUBSCR": 1, "DELETE_SUBSCR": 1, "STORE_SLICE": 2}
#: Python 3.10 has these in place of COPY and SWAP.
_OLD_FORMS = {
    "DUP_TOP": [("COPY", 1)],
    "DUP_TOP_TWO": [("COPY", 2), ("COPY", 2)],
    "ROT_TWO": [("SWAP", 2)],
    "ROT_THREE": [("SWAP", 3), ("SWAP", 2)],
}


class Writes:
    """It ignores branches and calls, so it can miss a write, which then counts as a change to the dataset."""

    def __init__(self, code: CodeType) -> None:
        #: What is given a new value, and what has its contents changed.
        self.assigned: set[Chain] = set()
        self.edited: set[Chain] = set()
        self._stack: list[Chain | None] = []
        self._variables: dict[str, Chain | None] = {name: (f"<{name}>",) for name in code.co_freevars}
        if code.co_argcount:
            self._variables[code.co_varnames[0]] = (SELF,)
        self._closure = code.co_freevars
        for step in dis.get_instructions(code):
            self._follow(step)

    def _pop(self) -> Chain | None:
        return self._stack.pop() if self._stack else None

    def _follow(self, step: dis.Instruction) -> None:
        name, stack = step.opname, self._stack
        effect = dis.stack_effect(step.opcode, step.arg, jump=False)
        if "_FAST" in name or name.endswith("_DEREF"):
            self._use_variables(step)
        elif name == "LOAD_GLOBAL":
            stack += [*[None] * (effect - 1), (step.argval,)]
        elif name == "STORE_GLOBAL":
            self._pop()
            self.assigned.add((step.argval,))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self._load_attribute(step.argval, is_call=effect > 0)
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and step.argrepr == "[]"):
            self._pop()
        elif name == "BINARY_SLICE":
            del stack[-2:]
        elif name in _KEYS:
            self._store(step)
        elif name in ("COPY", "SWAP") or name in _OLD_FORMS:
            self._rearrange(_OLD_FORMS.get(name) or [(name, step.argval)])
        elif name in ("FOR_ITER", "UNPACK_SEQUENCE"):
            stack += stack[-1:] * effect
        elif effect > 0:
            stack += [None] * effect
        elif name not in _IDLE:
            del stack[max(len(stack) + effect, 0) :]
            if stack and not name.startswith(_LEAVES_THE_TOP):
                stack[-1] = None

    def _use_variables(self, step: dis.Instruction) -> None:
        # Since Python 3.13, one step can use two local variables.
        verbs = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
        for verb, variable in zip(verbs, step.argval if type(step.argval) is tuple else [step.argval], strict=False):
            if verb == "LOAD":
                self._stack.append(self._variables.get(variable))
            elif variable in self._closure:
                self._pop()
                self.assigned.add((f"<{variable}>",))
            else:
                self._variables[variable] = self._pop()

    def _load_attribute(self, name: str, *, is_call: bool) -> None:
        owner = self._pop()
        edits_a_tensor = name.endswith("_") and not name.startswith("_")
        if is_call and owner is not None and (name in _EDITING_METHODS or edits_a_tensor):
            self.edited.add(owner)
        self._stack += [None, None] if is_call else [owner and (*owner, name)]

    def _store(self, step: dis.Instruction) -> None:
        for _ in range(_KEYS[step.opname]):
            self._pop()
        target = self._pop()
        if step.opname != "DELETE_SUBSCR":
            self._pop()  # the value
        if target is not None and step.opname == "STORE_ATTR":
            self.assigned.add((*target, step.argval))
        elif target is not None:
            self.edited.add(target)

    def _rearrange(self, moves: list[tuple[str, int]]) -> None:
        stack = self._stack
        for move, depth in moves:
            stack[:0] = [None] * (depth - len(stack))
            if move == "COPY":
                stack.append(stack[-depth])
            else:
                stack[-1], stack[-depth] = stack[-depth], stack[-1]


writes_of = functools.lru_cache(maxsize=4096)(Writes)
