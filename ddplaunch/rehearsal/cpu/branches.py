"""`--cpu`: finds the lines at which the script asks where a tensor is, and so takes its branch for the CPU."""

import dis
import itertools
import os
from types import CodeType, FrameType

from ...origins import is_user_file
from ...probe import stacks
from ...probe.connection import Connection
from ...protocol.places import place_of
from ...protocol.probe import CpuBranch

_MOST_BRANCHES = 8


def _line_of_comparison(code: CodeType, offset: int) -> int | None:
    """Return the line that compares the `type` of the device read at `offset`, at once or through a variable."""
    later = [op for op in dis.get_instructions(code) if op.offset > offset]
    variable = later[0].argval if later and later[0].opname.startswith("STORE_") else None
    lines = dict(dis.findlinestarts(code))
    for at, (op, following) in enumerate(itertools.pairwise(later)):
        is_ours = at == 0 or (variable is not None and later[at - 1].argval == variable)
        named = following.argval if isinstance(following.argval, tuple | frozenset) else [following.argval]
        if is_ours and (op.opname, op.argval) == ("LOAD_ATTR", "type") and ("cuda" in named or "cpu" in named):
            return lines[max(start for start in lines if start <= op.offset)]
    return None


class Branches:
    """Tells the launcher, once for each place, of branches on a tensor's device. Any thread of the script enters it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._seen: set[tuple[CodeType, int]] = set()
        self._told, self._has_told_of_attention = 0, False

    def attention_imitated(self, *_: object, **__: object) -> None:
        if not self._has_told_of_attention:
            self._has_told_of_attention = True
            self._connection.send(CpuBranch(place_of(stacks.own_line()), is_flex_attention=True))

    def attribute_read(self, name: str, frame: FrameType) -> None:
        code = frame.f_code
        if name not in ("is_cuda", "device") or (code, frame.f_lasti) in self._seen:
            return
        self._seen.add((code, frame.f_lasti))
        if is_user_file(code.co_filename) and self._told < _MOST_BRANCHES:
            line = frame.f_lineno if name == "is_cuda" else _line_of_comparison(code, frame.f_lasti)
            if line:
                self._told += 1
                self._connection.send(CpuBranch(f"{os.path.basename(code.co_filename)}:{line}"))
