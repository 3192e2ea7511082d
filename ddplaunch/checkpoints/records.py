"""What a rank tells its own supervisor about files. None of it goes to another node."""

from ..nan.records import Content
from ..protocol.codec import Message


class FileNews(Message):
    path: str


class Saved(FileNews):
    content: Content
    step: int  # backward passes begun by then
    update: int
    identity: list[int]  # finds the file again after a rename; see `formats.identity_of`
    folder: str = ""  # the script's working folder


class WrittenAfterNan(FileNews):
    """A file was written while the weights were non-finite, by a writer that does not show us what it writes."""


class FolderMadeAfterNan(FileNews):
    pass


class WeightsRecovered(FileNews):
    """The folders that were made since the NaN may now come to hold good checkpoints."""


class CopyLeft(FileNews):
    copy: str  # empty if there was no room
