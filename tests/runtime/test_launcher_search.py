"""A rank that never joins a group is searched for a launcher less and less often."""

import itertools
from unittest.mock import Mock

from ddplaunch.console.stream import Transcript
from ddplaunch.protocol.observations import RankView
from ddplaunch.runtime.ranks import unwatched
from ddplaunch.runtime.ranks.rank import Rank


def test_searches_grow_rare_and_begin_anew_with_the_next_python(monkeypatch):
    monkeypatch.setattr(unwatched, "tree", Mock())
    monkeypatch.setattr(unwatched.launchers, "find_launcher", lambda *_: ["torchrun"])
    rank = Rank(RankView(0, pid=1234), Transcript())
    search = unwatched.LauncherSearch(rank, "error.json")
    looks = [tick / 2 for tick in range(1200)]
    searched = [now for now in looks if search.finds_one(now)]
    assert searched[:10] == looks[:10] and len(searched) < len(looks) / 8
    assert max(later - earlier for earlier, later in itertools.pairwise(searched)) == 5
    rank.probe = Mock()
    assert all(search.finds_one(600 + now) for now in looks[:10])
