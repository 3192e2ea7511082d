"""The files that a rank has saved, and the fact that several have saved one."""

from typing import NamedTuple

from ...protocol.frames import Frame
from ...protocol.observations import Fact, Observation


class Moment(NamedTuple):
    """When a save happened. Two ranks' saves at one moment may overlap."""

    update: int
    collectives: int  # collectives since that update: ranks that save between different barriers take turns
    holds_a_lock: bool


class SavedFiles(Observation):
    moments: dict[str, list[Moment]]  # when each of the latest paths was first and last saved
    frames: dict[str, Frame]
    has_overflowed: bool = False


class SharedFile(Fact):
    path: str
    at: str
