"""`nn.Module`, as a step of a pipeline."""

from __future__ import annotations

import torch

#: The attributes in which this torch keeps a module's hooks.
_HOOKS = tuple(name for name in vars(torch.nn.Module()) if "forward" in name and name.endswith("hooks"))


def is_customised(step: object) -> bool:
    """Whether calling this object may do something else than its class says: it has hooks, or methods of its own."""
    state = getattr(step, "__dict__", {})
    return "forward" in state or "transform" in state or any(map(state.get, _HOOKS))
