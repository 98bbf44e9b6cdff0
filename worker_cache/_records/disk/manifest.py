"""The file that says what a cache folder holds."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from worker_cache._errors import CacheError, DamageError
from worker_cache._system import files

FORMAT = 2
NAME = "manifest.json"
DRAFT = "manifest.draft"
MAX_SIZE = 4 << 20
BACKENDS = ("mmap", "lmdb")

NO_DRAWS, FROZEN = "none", "frozen"
#: The kind of the cache that holds what the known readers have decoded, for all datasets.
FILES = "files"
#: The part of an identity which says that entries are found by `key=`.
KEYED = "keys"

_MAX_PARTS = 5000
_TYPES: dict[str, Any] = {
    "kind": str,
    "name": str,
    "identity": str,
    "backend": str,
    "length": int | None,
    "parts": dict,
    "created": int,
    "witness": int | None,
}


class NewerFormatError(CacheError):
    """A cache was written by a later release."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    #: "dataset", "function", "stream", "recording" for one worker's part of a stream, or FILES.
    kind: str
    name: str
    identity: str
    backend: str
    length: int | None
    #: What the identity was made from, to tell a person what changed. Label to digest or short value.
    parts: dict[str, str]
    #: Nanoseconds since the epoch.
    created: int = 0
    #: An index at which this cache differs from another of the same identity. The file calls it "witness".
    differs_at: int | None = None
    #: For a dataset whose pipelines are cut, which steps were cached and which were live when the cache was made.
    steps: str = ""
    #: NO_DRAWS, FROZEN, or nothing for a cache whose samples were not watched for draws.
    draws: str = ""
    #: A folder keeps the version that it was made with, so the release that made it can go on using it.
    format: int = FORMAT
    #: The dataset's attributes and variables that `key=` would leave out of its identity. The file does not have them.
    tables: frozenset[str] = frozenset()

    @classmethod
    def of(cls, kind: str, name: str, backend: str, length: int | None, parts: dict[str, str]) -> Manifest:
        parts = {**parts, "class": name, "backend": backend, "length": str(length)}
        identity = _digest([kind, parts])
        # If there are too many to keep, drop those of the code that is farthest from the dataset.
        labels = sorted(parts, key=lambda label: "." in label or "(used by" in label)[:_MAX_PARTS]
        shown = {label[:200]: parts[label][:100] for label in labels}
        return cls(kind, name, identity, backend, length, shown, draws=NO_DRAWS)

    def frozen(self) -> Manifest:
        """That of the cache in which the same dataset keeps its draws."""
        return dataclasses.replace(self, identity=_digest([self.identity, FROZEN]), draws=FROZEN)

    def without_parts(self) -> Manifest:
        """To keep a worker's pickle small. The worker reads them from the folder if it needs them."""
        return dataclasses.replace(self, parts={})

    @property
    def folder_name(self) -> str:
        return f"{re.sub(r'[^A-Za-z0-9_]', '', self.name.rpartition('.')[2])[:40]}-{self.identity[:16]}"

    @property
    def seed(self) -> int:
        return int(self.identity[:16], 16)

    def differences(self, earlier: Manifest) -> list[str]:
        """The parts that differ, each as a phrase."""
        phrases = []
        for label in sorted(self.parts.keys() | earlier.parts.keys()):
            old, new = earlier.parts.get(label), self.parts.get(label)
            if old is None or new is None:
                phrases.append(f"{label} is {'new' if old is None else 'gone'}")
            elif old != new:
                hidden = old.startswith("#") or new.startswith("#")
                phrases.append(f"{label} changed" if hidden else f"{label} changed from {old} to {new}")
        if not phrases:
            return ["only the samples differ" if self.identity == earlier.identity else "code that it reaches changed"]
        return sorted(phrases, key=lambda phrase: " changed" not in phrase)

    def differs_only_in_its_samples(self, earlier: Manifest) -> bool:
        labels = {label for label, _ in self.parts.items() ^ earlier.parts.items()}
        names = {label.removeprefix("attribute ").partition(" (used by")[0] for label in labels}
        return bool(names) and names <= {"length", *self.tables}

    def explain(self, earlier: Manifest) -> str:
        phrases = self.differences(earlier)
        return "; ".join(phrases[:6]) + (f"; and {len(phrases) - 6} more" if len(phrases) > 6 else "")


def _digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).hexdigest()


def write(folder: Path, manifest: Manifest) -> None:
    fields = {"format": manifest.format, "tool": "worker-cache", **dataclasses.asdict(manifest)}
    del fields["tables"]
    fields["witness"] = fields.pop("differs_at")
    text = json.dumps({**fields, "checksum": _digest(fields)}, indent=1)
    files.replace_contents(folder / NAME, folder / DRAFT, text.encode())


def read(folder: Path) -> Manifest:
    """Raises FileNotFoundError, DamageError or NewerFormatError."""
    raw = files.File.open(folder / NAME, writable=False).read(0, MAX_SIZE + 1)
    if len(raw) > MAX_SIZE:
        raise DamageError(f"the manifest is larger than the limit of {MAX_SIZE} bytes")
    try:
        fields = json.loads(raw)
        version, checksum = fields["format"], fields.pop("checksum", None)
        written_as = next((each for each in range(1, FORMAT + 1) if checksum == _digest({**fields, "format": each})), 0)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise DamageError(f"the manifest is malformed: {error!r}") from error
    # One flipped bit can raise the version. The checksum tells that from the work of a later release.
    if type(version) is int and version > FORMAT and not (written_as and (version ^ written_as).bit_count() == 1):
        raise NewerFormatError(
            f"{folder} has format version {version}, and this worker_cache reads up to version {FORMAT}. "
            "Upgrade worker-cache, or use another cache_dir. The cache was left untouched."
        )
    if not written_as or version != written_as:
        raise DamageError("the manifest fails its checksum")
    if not _well_formed(fields):
        raise DamageError("the manifest is malformed")
    known = {name: fields[name] for name in _TYPES}
    known["differs_at"] = known.pop("witness")
    return Manifest(**known, steps=str(fields.get("steps", "")), draws=str(fields.get("draws", "")), format=written_as)


def _well_formed(fields: dict[str, Any]) -> bool:
    return (
        all(isinstance(fields.get(name, ...), kind) for name, kind in _TYPES.items())
        and fields["backend"] in BACKENDS
        and re.fullmatch("[0-9a-f]{32}", fields["identity"]) is not None
        and all(isinstance(value, str) for value in fields["parts"].values())
    )
