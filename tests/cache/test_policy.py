import itertools

import pytest

from worker_cache._validity.policy import Reason, Situation, Step, Verdict, decide

USUAL = Situation(
    is_changed=False,
    has_own_folder=True,
    verdict=Verdict.SETTLED,
    needs_matches=True,
    can_compare=True,
    must_settle=False,
    is_read_only=False,
    shares_a_pipe=False,
    is_random=False,
)
UNKNOWN, OPEN, SETTLED, REJECTED = Verdict


@pytest.mark.parametrize(
    ("facts", "step", "reason"),
    [
        ({}, Step.READ_AND_WRITE, None),
        ({"is_read_only": True}, Step.READ, None),
        ({"verdict": UNKNOWN}, Step.COMPARE, None),
        ({"verdict": UNKNOWN, "is_read_only": True}, Step.COMPARE, None),
        ({"verdict": UNKNOWN, "needs_matches": False}, Step.READ_AND_WRITE, None),
        ({"verdict": UNKNOWN, "can_compare": False}, Step.BYPASS, Reason.CHECKS_SPENT),
        ({"verdict": OPEN, "must_settle": True, "can_compare": False}, Step.BYPASS, Reason.CHECKS_SPENT),
        ({"verdict": OPEN}, Step.READ_AND_WRITE, None),
        ({"verdict": OPEN, "must_settle": True}, Step.COMPARE, None),
        ({"verdict": REJECTED}, Step.BYPASS, None),
        ({"verdict": REJECTED, "can_compare": False}, Step.BYPASS, None),
        ({"is_changed": True}, Step.READ_AND_WRITE, None),
        ({"is_changed": True, "verdict": UNKNOWN}, Step.COMPARE, None),
        ({"is_changed": True, "has_own_folder": False}, Step.BYPASS, Reason.CHANGED),
        ({"is_changed": True, "has_own_folder": False, "can_compare": False}, Step.BYPASS, Reason.CHANGED),
        ({"is_random": True}, Step.BYPASS, None),
        ({"shares_a_pipe": True}, Step.READ, Reason.PIPE),
        ({"shares_a_pipe": True, "verdict": UNKNOWN}, Step.BYPASS, Reason.PIPE),
        ({"shares_a_pipe": True, "verdict": OPEN}, Step.BYPASS, Reason.PIPE),
        ({"shares_a_pipe": True, "verdict": UNKNOWN, "needs_matches": False}, Step.READ, Reason.PIPE),
    ],
)
def test_the_table(facts, step, reason):
    assert decide(USUAL._replace(**facts)) == (step, reason)


def test_what_holds_in_every_situation():
    choices = (Verdict if name == "verdict" else (False, True) for name in Situation._fields)
    for situation in itertools.starmap(Situation, itertools.product(*choices)):
        step, reason = decide(situation)
        if situation.is_random or (situation.is_changed and not situation.has_own_folder):
            assert step is Step.BYPASS
        if step is Step.READ_AND_WRITE:
            assert not (situation.is_read_only or situation.shares_a_pipe)
        if step in (Step.READ, Step.READ_AND_WRITE):
            assert situation.verdict in ((OPEN, SETTLED) if situation.needs_matches else (UNKNOWN, OPEN, SETTLED))
        if step in (Step.READ, Step.BYPASS) and not situation.is_random:
            assert reason is not None or situation.is_read_only or situation.verdict is REJECTED
