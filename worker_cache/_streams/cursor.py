"""One worker's place in its pass over a stream."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

_KEY = "worker_cache"


@dataclasses.dataclass
class Cursor:
    has_begun: bool = False
    has_ended: bool = False
    served: int = 0
    #: None until the pass has been planned.
    replays: bool | None = None
    #: These two decide a shuffled replay's order. `epoch` counts passes, through any number of resumes.
    seed: int = 0
    epoch: int = 0
    #: What the stream's own `state_dict` gave, while the stream itself was read.
    own_state: Any = None

    def as_state(self) -> dict[str, Any]:
        return {_KEY: dataclasses.asdict(self)}

    @classmethod
    def from_state(cls, state: Any) -> Cursor:
        """Any other state is taken for the stream's own."""
        if isinstance(state, Mapping) and _KEY in state:
            return cls(**state[_KEY])
        return cls(has_begun=True, own_state=state)
