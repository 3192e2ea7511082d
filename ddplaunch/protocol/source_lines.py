"""Frames cross between nodes without their source. A node puts back the lines that its own ranks have shown."""

from dataclasses import replace

from .frames import Frame
from .texts import Value, map_records


class SourceLines:
    """Remembers the source line of each frame that it has seen, to put it back into frames that lack it."""

    def __init__(self) -> None:
        self._known: dict[Frame, Frame] = {}

    def take_from(self, frame: Frame) -> Frame:
        bare = replace(frame, code="")
        if frame.code:
            self._known[bare] = frame
        return bare

    def learn(self, value: object) -> None:
        map_records(value, lambda record: self.take_from(record) if isinstance(record, Frame) else record)

    def put_into(self, value: Value) -> Value:
        return map_records(value, lambda part: self._known.get(part, part) if isinstance(part, Frame) else part)
