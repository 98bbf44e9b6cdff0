"""Finds the folders of release 0.1.0, which computed some identities and some digests of changes in another way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

#: Ends the name of a temporary folder. Release 0.1.0 would take a folder without it for its own leftover.
TEMPORARY_SUFFIX = ".2"


def has_lock_as_lease(temporary_folder: Path) -> bool:
    """Release 0.1.0 kept its temporary folders in being with a plain lock."""
    return not temporary_folder.name.endswith(TEMPORARY_SUFFIX)


def earlier_parts(
    parts: dict[str, str], with_every_generator: Callable[[], dict[str, str]] | None
) -> Iterator[dict[str, str]]:
    """The parts under which a cache may exist already. It then keeps that identity.

    Release 0.1.0 did not count the code of `__getitems__`, which `parts` must leave out. It did count the generators
    that decoding does not depend on, so pass `with_every_generator` if there are any.
    """
    yield parts
    if with_every_generator is not None:
        yield with_every_generator()


def earlier_digest(reading: Any, hash_contents: Callable[[list[Any]], str]) -> int:
    """What release 0.1.0 made of the `Reading` of one changed path. It hashed the contents of longer collections."""
    if not reading.collections or not all(table.is_portable for table in reading.tables):
        return int(reading.notes)
    return int(hash_contents(reading.collections)[:15], 16)
