"""Places in a rank's code."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    code: str = ""
    user: bool = False  # neither the standard library nor an installed package


@dataclass
class Stack:
    thread: str
    frames: list[Frame]  # outermost first


@dataclass
class Variables:
    """The variables of one frame of the main thread, as text. They are the user's data, so no record holds them."""

    frame: Frame
    values: dict[str, str]
