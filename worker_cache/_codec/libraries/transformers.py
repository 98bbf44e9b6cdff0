"""What the tokenizers and the processors of transformers return."""

from __future__ import annotations

import importlib
from typing import Any

from worker_cache._codec.libraries.adapter import Adapter


def _fields(value: Any) -> dict[str, Any]:
    fields = dict(vars(value))
    # A fast tokenizer's own results, which `word_ids()` and the like read. Their state is JSON.
    if fields.get("_encodings") is not None:
        fields["_encodings"] = [encoding.__getstate__() for encoding in fields["_encodings"]]
    return fields


def _encoding(state: bytes) -> Any:
    encoding = importlib.import_module("tokenizers").Encoding()
    encoding.__setstate__(state)
    return encoding


def _build(cls: type, fields: dict[str, Any]) -> Any:
    value: Any = object.__new__(cls)
    vars(value).update(fields)
    if fields.get("_encodings") is not None:
        vars(value)["_encodings"] = list(map(_encoding, fields["_encodings"]))
    return value


BATCH_ENCODING = Adapter("transformers", "BatchEncoding", _fields, _build)
BATCH_FEATURE = Adapter("transformers", "BatchFeature", _fields, _build)
