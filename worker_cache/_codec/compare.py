"""Whether two decodes of one sample agree. Floats may differ by rounding, as they do between CPUs and thread counts."""

from __future__ import annotations

import cmath
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from worker_cache._codec import arrays, images, pickling, sparse
from worker_cache._codec.libraries import monai, tensor_subclasses
from worker_cache._codec.libraries.known import adapter_for
from worker_cache._torch import tensors

#: Relative tolerance by the bytes in a float.
_TOLERANCE = {1: 0.0, 2: 8e-3, 4: 1e-5}
_DOUBLE = 1e-7


def difference(first: Any, second: Any) -> str | None:
    """The first field in which two samples differ, or None."""
    return next(differences(first, second), None)


def differences(first: Any, second: Any) -> Iterator[str]:
    return (path for path, _, _ in unequal_leaves(first, second))


def unequal_leaves(first: Any, second: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each field in which two samples differ, with its two values."""
    pending = [("", first, second)]
    seen: dict[tuple[int, int], object] = {}
    while pending:
        path, a, b = pending.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        seen[id(a), id(b)] = (a, b)  # keeps the ids from being reused
        equal = _equal_leaves(a, b) if type(a) is type(b) else False
        if equal is None:
            left, right = _members(a), _members(b)
            equal = list(left) == list(right)
            pending.extend((path + label, left[label], right[label]) for label in reversed(left) if equal)
        if not equal:
            yield path or "the sample", a, b


def _equal_leaves(a: Any, b: Any) -> bool | None:
    """None for values that have parts."""
    if arrays.is_plain(a):
        if a.dtype != b.dtype or a.shape != b.shape:
            return False
        if a.dtype.is_floating_point or a.dtype.is_complex:
            wide = torch.complex128 if a.dtype.is_complex else torch.float64
            size = a.dtype.itemsize // (2 if a.dtype.is_complex else 1)
            if size > 1:
                return _close(a.detach().to(wide).numpy(), b.detach().to(wide).numpy(), size)
        return np.array_equal(arrays.tensor_bytes(a.contiguous())[0], arrays.tensor_bytes(b.contiguous())[0])
    if type(a) is np.ndarray or isinstance(a, np.generic):
        return _equal_arrays(np.asarray(a), np.asarray(b))
    if type(a) in (float, complex):
        return (cmath.isnan(a) and cmath.isnan(b)) or cmath.isclose(a, b, rel_tol=_DOUBLE)
    if isinstance(a, (str, bytes, bytearray, int, set, frozenset, type, torch.dtype)) or callable(a):
        return bool(a == b) or (None if callable(a) else False)
    if isinstance(a, (torch.UntypedStorage, torch.TypedStorage)):
        return torch.equal(*(pickling.as_tensor(tensors.untyped(each)) for each in (a, b)))
    return None


def _equal_arrays(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.dtype.names:
        return all(_equal_arrays(a[name], b[name]) for name in a.dtype.names)
    if a.dtype.hasobject:
        return difference(a.tolist(), b.tolist()) is None
    if a.dtype.kind in "fc":
        return _close(a, b, a.dtype.itemsize // (2 if a.dtype.kind == "c" else 1))
    return a.tobytes() == b.tobytes()


def _close(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any], size: int) -> bool:
    tolerance = _TOLERANCE.get(size, _DOUBLE)
    with np.errstate(all="ignore"):
        magnitudes = np.abs(a[np.isfinite(a)])
        # Values near zero carry the rounding of the typical value. The median ignores no-data markers such as -3e38.
        typical = float(np.median(magnitudes)) if magnitudes.size else 0.0
        return bool(np.allclose(a, b, rtol=tolerance, atol=tolerance * typical, equal_nan=True))


def _members(value: Any) -> dict[str, Any]:
    if type(value) is dict:
        # MONAI's older form of a history lies in the sample itself.
        value = monai.without_ids(value) if "id" in value and "orig_size" in value else value
        return {f"[{key!r}]": item for key, item in sorted(value.items(), key=lambda pair: repr(pair[0]))}
    if isinstance(value, (list, tuple)):
        return {f"[{place}]": item for place, item in enumerate(value)}
    if images.is_image(value):
        return {"": images.image_fields(value)}
    if sparse.is_sparse(value):
        return {"": sparse.sparse_fields(value)}
    adapter = adapter_for(type(value))
    if isinstance(value, torch.Tensor) and adapter is not None:
        plain, attributes = tensor_subclasses.fields(value)
        return {"": plain, **{f".{name}": monai.without_ids(item) for name, item in sorted(attributes.items())}}
    with contextlib.suppress(ValueError):
        if adapter is not None:
            return {"": (adapter.compared_fields or adapter.fields)(value)}
    parts = pickling.reduction(value)
    return {} if parts is None else {"": parts}  # a handle has nothing to compare
