"""Tries a shortcut less and less often while it keeps failing."""

_LONGEST_GAP = 64


class BackOff:
    """The gap between tries doubles with each failure, up to a limit, and a success closes it."""

    def __init__(self) -> None:
        self._gap = 0
        self._turns_to_skip = 0

    def is_due(self) -> bool:
        """Call this once for each turn."""
        self._turns_to_skip -= 1
        return self._turns_to_skip < 0

    def note(self, *, worked: bool) -> None:
        self._turns_to_skip = 0 if worked else self._gap
        self._gap = 0 if worked else min(2 * self._gap + 1, _LONGEST_GAP)
