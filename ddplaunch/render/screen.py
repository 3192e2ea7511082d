"""What the screen can show, and rich set up for it. Every cell is `Text`, so that no user's text is read as markup."""

import functools
import os
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING

from ..words import plain

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table
    from rich.text import Text

_PIPE_WIDTH = 160


def clip(line: str, width: int) -> str:
    """Cut a line to `width`, ending it in "...". A width of 0 is no limit."""
    return line if not width or len(line) <= width else line[: max(width - 3, 1)] + "..."


def wants_colour(fd: int) -> bool:
    return os.isatty(fd) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def columns() -> int:
    """The width to fit on stdout, or 0 into a pipe."""
    return os.get_terminal_size().columns if sys.stdout.isatty() else 0


@functools.cache
def console() -> "Console":
    from rich.console import Console

    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    return Console(
        width=width, markup=False, emoji=False, highlight=False, color_system="auto" if wants_colour(1) else None
    )


def show(renderable: "RenderableType", *, crop: bool = False) -> None:
    """Print to stdout, without the spaces that rich pads each line with."""
    with console().capture() as captured:
        console().print(renderable, no_wrap=crop or None, overflow="crop" if crop else None)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def cell(value: object, style: str = "") -> "Text":
    from rich.text import Text

    return Text(plain(str(value).replace("\n", " ")).encode(errors="replace").decode(), style)


def table(*headers: str, numbers: Collection[str] = (), flexible: str = "") -> "Table":
    """Make an empty table. The column that `flexible` names shrinks when the screen is narrow."""
    from rich.table import Table

    result = Table(box=None, pad_edge=False, header_style="bold", expand=bool(flexible) and sys.stdout.isatty())
    for header in headers:
        justify = "right" if header in numbers else "left"
        result.add_column(header, justify=justify, no_wrap=True, ratio=1 if header == flexible else None)  # type: ignore[arg-type]
    return result
