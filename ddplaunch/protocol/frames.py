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
