"""When the failure of a script's own worker is the job's. Until then it is the parent's to judge."""

from collections.abc import Sequence

from ..diagnose.waits import is_waiting
from ..protocol.observations import RankView

_PASSED_ON = ("ProcessRaisedException", "ProcessExitedException")  # what mp.spawn raises for a worker


def is_missed(gone: RankView, living: Sequence[RankView]) -> bool:
    """True if a living worker waits for the gone one's group, and too few are left to make that group whole."""
    for waiter in filter(is_waiting, living):
        members = [view for view in living if _may_share_a_group(view, waiter)]
        if _may_share_a_group(gone, waiter) and len(members) < waiter.world:
            return True
    return False


def _may_share_a_group(view: RankView, waiter: RankView) -> bool:
    return not view.joined or view.world == waiter.world


def may_have_failed_parent(gone: RankView, parent: RankView) -> bool:
    """True if the parent has failed, unless the worker was a lone trial and the parent raised its own error."""
    if not parent.failed:
        return False
    ending = parent.ending
    has_own_error = ending and ending.how == "raised" and not ending.headline.partition(":")[0].endswith(_PASSED_ON)
    return not (has_own_error and gone.world == 1)
