"""What a process may do with a cache. This is the whole rule, and it touches nothing.

A folder holds the samples of one identity in one state. Matching samples can show that the source data behind a folder
is unchanged. They never show that another state would give the same samples.
A check that cannot be made has not passed.
"""

from __future__ import annotations

import enum
from typing import NamedTuple


class Verdict(enum.IntEnum):
    """What comparing fresh decodes with a folder has shown."""

    #: Nothing yet, or the folder was empty.
    UNKNOWN = 0
    #: It agrees so far. Entries of other writers are still compared as they are read.
    OPEN = 1
    SETTLED = 2
    REJECTED = 3


class Situation(NamedTuple):
    #: Whether the dataset's code or state differs from when it was wrapped.
    is_changed: bool
    #: Whether a folder is, or can become, that of this state. A run gives one only to the first state that it reads.
    has_own_folder: bool
    verdict: Verdict
    #: Whether spot checks are on, and the folder has yet to get its number of matches in this state.
    needs_matches: bool
    #: Whether the run has decodes left for that.
    can_compare: bool
    #: Whether batches are to be read with no further checks.
    must_settle: bool
    is_read_only: bool
    #: Whether this worker reads a pipe that other processes read too, so that its decodes may be wrong.
    shares_a_pipe: bool
    #: Whether the code is known to draw random numbers, and the user has not asked to keep one draw.
    is_random: bool


class Step(enum.Enum):
    READ_AND_WRITE = enum.auto()
    READ = enum.auto()
    #: Compare some samples, then ask again.
    COMPARE = enum.auto()
    #: Decode without the cache.
    BYPASS = enum.auto()


class Reason(enum.Enum):
    """Why a cache that could be filled is not. Each gets one warning."""

    CHANGED = enum.auto()
    PIPE = enum.auto()
    CHECKS_SPENT = enum.auto()


def decide(situation: Situation) -> tuple[Step, Reason | None]:
    if situation.is_random:
        return Step.BYPASS, None
    if situation.is_changed and not situation.has_own_folder:
        return Step.BYPASS, Reason.CHANGED
    if situation.verdict is Verdict.REJECTED:
        return Step.BYPASS, None  # the comparison has said what it found
    enough = Verdict.SETTLED if situation.must_settle else Verdict.OPEN
    is_trusted = situation.verdict >= enough or not situation.needs_matches
    if situation.shares_a_pipe:
        return (
            Step.READ if situation.verdict is Verdict.SETTLED or not situation.needs_matches else Step.BYPASS,
            Reason.PIPE,
        )
    if not is_trusted:
        return (Step.COMPARE, None) if situation.can_compare else (Step.BYPASS, Reason.CHECKS_SPENT)
    return Step.READ if situation.is_read_only else Step.READ_AND_WRITE, None
