"""The source of a dataset whose samples are cached whole."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from worker_cache._records import keys
from worker_cache._records.options import Options
from worker_cache._records.sample_keys import are_among
from worker_cache._records.stores.protocol import NAMED_KEYS, Key
from worker_cache._reflection.draws import Draws
from worker_cache._source import image_transforms
from worker_cache._torch.datasets import length_of
from worker_cache._validity import fallbacks
from worker_cache._validity.change.watch import OriginalState, Watch
from worker_cache._validity.source import Source, spread

BATCHED = ("__getitems__",)
_MOST_EXPECTED, _MOST_SEARCHED = 32, 1 << 16


class DatasetSource(Source):
    __slots__ = (
        "_dataset",
        "_decode_batch",
        "_expected",
        "_for_samples",
        "asked_batch_size",
        "drawn",
        "keys",
        "length",
    )

    can_go_live = True

    def __init__(
        self, dataset: Any, files: Callable[[Any], Any] | None, original: OriginalState | None, options: Options
    ) -> None:
        self._dataset, self._decode_batch, self.keys = dataset, options.decode_batch, options.keys
        #: By key, arguments that their entries cannot tell.
        self._expected: dict[Key, Any] = {}
        #: While `warm` runs, its own `batch_size`.
        self.asked_batch_size: int | None = None
        self.name = f"{type(dataset).__name__}.__getitem__"
        self.length = length_of(dataset)
        #: By `token_of` its argument, a sample that showed the dataset to be random, and has yet to be served.
        self.drawn: dict[Any, Any] = {}
        self.watch = Watch(dataset, original, length=self.length, also_calls=BATCHED if self._decode_batch else ())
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
            self.drawn[token_of(argument)] = sample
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
        is_told_by_its_index = self.keys is None and isinstance(key, bytes) and _is_builtin(argument)
        return keys.index_label(argument) if is_told_by_its_index else b""

    def expect(self, arguments: Mapping[Key, Any]) -> None:
        """These are about to be read, so a spot check may use them. It finds positions by itself."""
        others = ((key, argument) for key, argument in arguments.items() if type(argument) is not int)
        self._expected = dict(itertools.islice(others, _MOST_EXPECTED))

    def keys_to_try(self, stored: NDArray[Any], count: int) -> list[Key]:
        if self.keys is not None and stored.dtype == NAMED_KEYS:
            table = self.keys.table
            positions = np.unique(np.linspace(0, len(table) - 1, min(len(table), _MOST_SEARCHED), dtype=np.int64))
            positions = positions[are_among(table[positions], stored)]
            # Adding a sample moves the last one, which shows if samples depend on their positions.
            chosen = [*positions[-1:].tolist(), *spread(positions, count)]
            self._expected = {**{self.keys.of(position): position for position in chosen}, **self._expected}
        return list(dict.fromkeys([*self._expected, *spread(stored, count)])) if len(stored) else []

    def recall(self, key: Key, label: bytes) -> Any:
        if isinstance(key, int) or key in self._expected:
            return self._expected.get(key, key)
        try:
            return keys.labelled_index(label)
        except (ValueError, TypeError, msgpack.UnpackException):
            return None


def token_of(argument: Any) -> Key:
    """The same for each read of one sample, unless its index has no key."""
    return argument if type(argument) is int else keys.key_of_index(argument) or id(argument)


def _is_builtin(index: Any) -> bool:
    return all(map(_is_builtin, index)) if type(index) is tuple else type(index) in (int, str, bytes)
