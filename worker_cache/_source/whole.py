"""The source of a dataset whose samples are cached whole."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import msgpack

from worker_cache._records import keys
from worker_cache._records.stores.protocol import Key
from worker_cache._reflection.draws import Draws
from worker_cache._source import image_transforms
from worker_cache._torch.datasets import length_of
from worker_cache._validity import fallbacks
from worker_cache._validity.change.watch import OriginalState, Watch
from worker_cache._validity.source import Source

BATCHED = ("__getitems__",)


class DatasetSource(Source):
    __slots__ = ("_dataset", "_decode_batch", "_for_samples", "asked_batch_size", "drawn", "length")

    can_go_live = True

    def __init__(
        self, dataset: Any, files: Callable[[Any], Any] | None, original: OriginalState | None, decode_batch: int | None
    ) -> None:
        self._dataset, self._decode_batch = dataset, decode_batch
        #: While `warm` runs, its own `batch_size`.
        self.asked_batch_size: int | None = None
        self.name = f"{type(dataset).__name__}.__getitem__"
        self.length = length_of(dataset)
        #: By argument, a sample that showed the dataset to be random, and has yet to be served.
        self.drawn: dict[Any, Any] = {}
        self.watch = Watch(dataset, original, length=self.length, also_calls=BATCHED if decode_batch else ())
        self.files = files
        self._for_samples: tuple[object, Any] = (None, None)

    def decode(self, argument: Any) -> Any:
        return self._dataset[argument]

    def finish(self, stored: Any, argument: Any) -> Any:
        """The dataset's sample, given what is stored for it."""
        return stored

    def take_back(self, argument: Any, sample: Any, draws: Draws) -> None:
        # Decoding it again lets its files be cached, but only the generators can be put back, and only our own draws.
        if self.watch.keeps_state() or not draws.ran_alone:
            self.drawn[argument] = sample
        else:
            draws.undo()

    @property
    def batch_size(self) -> int:
        return self.asked_batch_size or self._decode_batch or 1

    @property
    def may_batch(self) -> bool:
        # `warm(batch_size=...)` may have filled the cache in an earlier run.
        return self._decode_batch is not None or "__getitems__" in self.watch.code.names

    def with_companions(self, argument: Any) -> list[Any]:
        batch, length = super().with_companions(argument), length_of(self._dataset)
        return [(argument + step) % length for step in range(len(batch))] if length and type(argument) is int else batch

    def decode_many(self, arguments: list[Any]) -> list[Any] | None:
        found, objection = self.observe(self._dataset.__getitems__, list(arguments))
        if objection is not None:
            return None
        samples = [] if isinstance(found, Mapping) else list(found)
        if len(samples) != len(arguments):
            raise TypeError(
                f"{type(self._dataset).__name__}.__getitems__ must return a list with a sample for each index. "
                f"For {len(arguments)} indices it returned a {type(found).__name__} of length {length_of(found)}."
            )
        return None if any(sample is None for sample in samples) else samples

    def decode_observed(self, argument: Any) -> tuple[Any, str | None]:
        return self.observe(self.decode, argument)

    def observe(self, decode: Callable[[Any], Any], argument: Any) -> tuple[Any, str | None]:
        return fallbacks.observe(decode, argument, self.watch.code)

    def for_samples(self, transform: Callable[..., Any] | None) -> Callable[[Any], Any] | None:
        """The wrapper's transform, in a form that takes a whole sample."""
        known, adapted = self._for_samples
        if known is not transform:
            adapted = image_transforms.for_samples(transform)
            self._for_samples = (transform, adapted)
        return adapted  # type: ignore[no-any-return]

    def describe(self, argument: Any) -> str:
        return f"sample {argument!r}"

    def label(self, key: Key, argument: Any) -> bytes:
        return b"" if isinstance(key, int) or not _is_builtin(argument) else keys.index_label(argument)

    def recall(self, key: Key, label: bytes) -> Any:
        if isinstance(key, int):
            return key
        try:
            return keys.labelled_index(label)
        except (ValueError, TypeError, msgpack.UnpackException):
            return None


def _is_builtin(index: Any) -> bool:
    return all(map(_is_builtin, index)) if type(index) is tuple else type(index) in (int, str, bytes)
