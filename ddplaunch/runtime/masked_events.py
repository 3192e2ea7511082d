"""Masks secrets in the core's events, from which the journal, the report and --notify have their text."""

from ..core import events
from ..masking import mask_text
from ..protocol import cluster
from ..protocol.codec import Message
from ..protocol.texts import map_texts

# The strings of other events are addresses and files, which the core must have as they are.
_WITH_TEXT = (
    *(events.Observed, events.RankNotStarted, events.StartFailed, events.Swept),
    *(cluster.GatheringStatus, cluster.JoinRefused, cluster.NodesDidNotGather, cluster.StoreLost),
)


def masked(event: Message) -> Message:
    return map_texts(event, mask_text) if isinstance(event, _WITH_TEXT) else event
