"""A rank that is taken for the only saver may be stopped before its save, which would leave shards of two steps."""

from unittest.mock import Mock

import pytest

from ddplaunch.protocol import counters
from ddplaunch.runtime.checkpoints import only_saver


def rank_at(steps, saved_after=None):
    page = counters.CounterPage()
    page.values[counters.BACKWARDS] = steps
    page.values[counters.FIRST_SAVE_STEP] = 0 if saved_after is None else saved_after + 1
    return Mock(probe=Mock(page=page))


@pytest.mark.parametrize(
    ("peer", "is_only"),
    [((4,), False), ((5,), False), ((6,), True), ((6, 5), False)],
    ids=["behind", "may be about to save", "has gone past", "saves too"],
)
def test_a_peer_must_have_gone_past_the_save_without_its_own(peer, is_only):
    saver = rank_at(6, saved_after=5)
    assert only_saver([saver, rank_at(*peer)]) is (saver if is_only else None)
