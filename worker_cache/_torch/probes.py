"""Finds the private names of torch that we use, and tries each before it is relied on.

A probe's `value` is None where torch has renamed or changed the thing. Its user then takes a slower way.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info

from worker_cache._errors import CacheWarning
from worker_cache._system import messages
from worker_cache._system.lazy import lazy

_probes: list[Probe] = []


class Probe:
    def __init__(self, module: str, name: str, works: Callable[[Any], bool], cost: str) -> None:
        self._module, self._name, self._works = module, name, works
        self.complaint = f"{module}.{name} ({cost})"
        _probes.append(self)

    @lazy
    def value(self) -> Any:
        try:
            found = functools.reduce(getattr, self._name.split("."), importlib.import_module(self._module))
            return found if self._works(found) else None
        except Exception:
            return None


@functools.cache
def warn_of_failures() -> None:
    """One warning for all that this torch lacks. Workers leave it to their parent."""
    complaints = [probe.complaint for probe in _probes if probe.value is None]
    if complaints and get_worker_info() is None:
        message = (
            f"torch {torch.__version__} has renamed or changed what worker_cache uses: {'; '.join(complaints)}. "
            "Samples and batches are still right. Upgrade worker-cache, or use an earlier torch."
        )
        messages.warn(message, CacheWarning)


def _steers_collation(rules: dict[type, Any]) -> bool:
    class Marker:
        pass

    rules[Marker] = lambda batch, collate_fn_map: len(batch)
    try:
        return torch.Tensor in rules and default_collate([Marker()]) == 1
    finally:
        del rules[Marker]


def _wraps_errors(cls: Any) -> bool:
    try:
        raise KeyError
    except KeyError:
        return cls().exc_type is KeyError


def _counts_edits(version: Any) -> bool:
    with torch.inference_mode(False):
        tensor = torch.zeros(1, device="cpu")
        before = version.__get__(tensor)
        return bool(version.__get__(tensor.add_(1)) > before)


def _pins(pin: Any) -> bool:
    return bool(pin({"name": "text"}) == {"name": "text"})


def _is_context(cls: Any) -> bool:
    with cls():
        return True


COLLATE_RULES = Probe(
    "torch.utils.data._utils.collate",
    "default_collate_fn_map",
    _steers_collation,
    "workers stack each batch in /dev/shm, and copy it once more",
)
PIN_MEMORY = Probe("torch.utils.data._utils.pin_memory", "pin_memory", _pins, "pinning takes longer")
ERROR_WRAPPER = Probe(
    "torch._utils", "ExceptionWrapper", _wraps_errors, "an error of a local class hangs a worker, as in torch's loader"
)
TENSOR_VERSION = Probe("torch", "Tensor._version", _counts_edits, "an edit to a large tensor is noticed later")
PLAIN_DISPATCH = Probe("torch", "_C.DisableTorchFunctionSubclass", _is_context, "tensor subclasses are slower to hash")
SPARSE_INDICES = Probe("torch", "Tensor._indices", callable, "only coalesced sparse tensors are cached")
SPARSE_VALUES = Probe("torch", "Tensor._values", callable, "only coalesced sparse tensors are cached")
MAKE_QUANTIZED = Probe("torch", "_make_per_tensor_quantized_tensor", callable, "quantized tensors are not cached")
