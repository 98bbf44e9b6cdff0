"""What a cache needs to know about the code that it stands in front of."""

from __future__ import annotations

import os
import random
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from worker_cache._records.disk.record import Record
from worker_cache._records.sample_keys import SampleKeys
from worker_cache._records.stores.protocol import Key
from worker_cache._reflection.draws import Draws
from worker_cache._validity.change.watch import OriginalState, Watch
from worker_cache._validity.files import listening


class Source:
    """An *argument* is whatever `decode` takes to make one sample: an index, or the arguments of a call."""

    # With no `__dict__`, it is passed over by code that walks a dataset's attributes, as MONAI does to seed them.
    __slots__ = ("files", "name", "watch")

    #: What a message calls the user's code, such as "Photos.__getitem__".
    name: str
    watch: Watch
    #: Argument to the path or paths that its sample is made from.
    files: Callable[[Any], Any] | None
    #: Whether the keys change with the state, so that a change needs no warning.
    keys_hold_state = False
    #: Whether it may be random. A library's reader is not, so it is not watched.
    may_draw = True
    #: Whether it may seed a generator. A hit does not do that, so nothing that draws may run after it.
    may_seed = True
    #: Whether code that draws goes on live. Otherwise it goes on uncached, with a warning.
    can_go_live = False
    #: Those that a dataset's `key=` gives.
    keys: SampleKeys | None = None

    @property
    def batch_size(self) -> int:
        """How many misses `decode_many` may be given at once."""
        return 1

    @property
    def may_batch(self) -> bool:
        """Whether stored samples may have come from `decode_many`."""
        return False

    def with_companions(self, argument: Any) -> list[Any]:
        """A batch that starts with this argument."""
        return [argument] * max(self.batch_size, 2)

    def decode_many(self, arguments: list[Any]) -> list[Any] | None:
        """A sample for each argument. None if they have to be decoded singly, to see which of them may be stored."""
        raise NotImplementedError

    def decode(self, argument: Any) -> Any:
        raise NotImplementedError

    def decode_observed(self, argument: Any) -> tuple[Any, str | None]:
        """The sample, and the objection to storing it if there is one, as for a fallback after a failed read."""
        return self.decode(argument), None

    def comparable(self, sample: Any) -> Any:
        """A decoded or stored sample, in a form that is the same whenever the samples are."""
        return sample

    def is_put_off(self, sample: Any) -> bool:
        """Whether this only stands for a sample that will be decoded again when its turn comes."""
        return False

    def take_back(self, argument: Any, sample: Any, draws: Draws) -> None:
        """This decode has drawn, so its read is about to be repeated live. That must not show in the result."""
        raise NotImplementedError

    def original_state(self) -> OriginalState:
        """What the source of a copy of the dataset has to be made with."""
        return self.watch.original_state()

    def describe(self, argument: Any) -> str:
        """The sample's name in a message."""
        raise NotImplementedError

    def label(self, key: Key, argument: Any) -> bytes:
        """What to store so that `recall` can find the argument again."""
        return b""

    def keys_to_try(self, stored: NDArray[Any], count: int) -> list[Key]:
        """Given the keys in a folder, some for a spot check of so many samples. It is empty only if they are."""
        return spread(stored, count)

    def recall(self, key: Key, label: bytes) -> Any:
        """The argument of a stored entry, or None if it cannot be known."""
        return None

    def is_current(self, argument: Any, stored: Record) -> bool:
        """Whether the files that are compared on every read are as they were when this was stored."""
        return self.files is None or stored.stamp == self.stamp(argument)

    def stamp(self, argument: Any) -> int:
        """A digest of the names, sizes and times of a sample's files. 0 if they are not tracked."""
        if self.files is None:
            return 0
        paths = self.files(argument)
        stamp = 0
        for path in [paths] if isinstance(paths, (str, bytes, os.PathLike)) else _paths(paths):
            listening.tell(path)  # for a miss around this read
            try:
                stat = os.stat(path)
                state = b"%d %d" % (stat.st_size, stat.st_mtime_ns)
            except OSError:
                state = b"missing"
            stamp = xxh3_64_intdigest(os.fsencode(path).rpartition(b"/")[2] + b"/" + state, stamp)
        return stamp | 1


def spread(keys: NDArray[Any], count: int) -> list[Any]:
    """Keys from all over an array: one from each of `count` stretches, then more in case those cannot be used."""
    chooser = random.Random()  # other keys in every run, so that the runs together cover more
    size, stretches = len(keys), min(count, len(keys))
    bounds = [(part * size // stretches, (part + 1) * size // stretches) for part in range(stretches)]
    places = dict.fromkeys(chooser.randrange(*bound) for _ in range(4) for bound in bounds)
    return list(map(keys.item, places))


def _paths(found: Any) -> list[Any]:
    paths = list(found) if hasattr(found, "__iter__") else [found]
    for path in paths:
        if not isinstance(path, (str, bytes, os.PathLike)):
            raise TypeError(f"source_files must return a path or a list of paths, and returned {found!r}.")
    return sorted(paths, key=os.fsencode) if isinstance(found, (set, frozenset)) else paths
