"""A rank that is taken for the only saver may be stopped before its save, which would leave shards of two steps."""

from unittest.mock import Mock

import pytest

from ddplaunch.protocol import counters
from ddplaunch.runtime.checkpoints import only_saver


def rank_at(updates, saved_after=None):
    page = counters.CounterPage()
    page.values[counters.UPDATES] = updates
    page.values[counters.UPDATE_AFTER_FIRST_SAVE] = 0 if saved_after is None else saved_after + 1
    return Mock(probe=Mock(page=page))


@pytest.mark.parametrize(
    ("updates", "peer", "is_only"),
    [(5, (5,), False), (6, (5,), False), (7, (6,), True), (7, (0,), True), (7, (6, 5), False)],
    ids=["has just saved", "may be ahead", "has met its peer since", "a peer that never trains", "a peer that saves"],
)
def test_a_rank_is_the_only_saver_once_its_peer_has_had_its_turn(updates, peer, is_only):
    saver = rank_at(updates, saved_after=5)
    assert only_saver([saver, rank_at(*peer)]) is (saver if is_only else None)
