"""Keeps free text out of the store between nodes, which anyone who reaches its port can read.

Each text is swapped for a ticket, which says nothing but whose it is. Node 0 judges with tickets in place of text, its
own too. When a verdict or a finding is shown, each node redeems those that it has issued.
"""

import os
import re
from dataclasses import replace

from ...diagnose.readings import exception_type, without_need_of_text
from ...protocol import facts
from ...protocol.cluster import NodeView
from ...protocol.frames import Frame
from ...protocol.observations import Caught, Ending
from ...protocol.probe import LeftTraining
from ...protocol.source_lines import SourceLines
from ...protocol.texts import Value, map_own_texts, map_records
from ...protocol.verdicts import Verdict

_TICKET = re.compile(r"(?P<type>[^:\n]*: )?\[shown only on (?P<host>[^\n\]]*) #(?P<key>[0-9a-f]{12})\]")
_MOST_TEXTS = 10_000


class Withheld:
    """The texts behind this node's latest tickets. Only the loop's thread enters it."""

    def __init__(self) -> None:
        self.host = ""  # this node's name, as the other nodes know it
        self._keys: dict[str, str] = {}  # by text, the least recently sent first
        self._texts: dict[str, str] = {}  # by key
        self._lines = SourceLines()

    def withhold(self, message: Value) -> Value:
        if isinstance(message, NodeView) and message.details:
            message = replace(message, details=list(map(without_need_of_text, message.details)))
        return map_records(message, self._withhold_from)

    def _withhold_from(self, record: object) -> object:
        if isinstance(record, Frame):
            return self._lines.take_from(record)
        match record:
            case Ending(how="raised") | Caught() | LeftTraining() if record.headline:
                headline = f"{exception_type(record.headline)}: {self._ticket_for(record.headline)}"
                record = replace(record, headline=headline)
        return map_own_texts(record, self._ticket_for)

    def _ticket_for(self, text: str) -> str:
        if _TICKET.fullmatch(text):
            return text
        key = self._keys.pop(text, None) or os.urandom(6).hex()
        self._keys[text], self._texts[key] = key, text
        if len(self._keys) > _MOST_TEXTS:
            del self._texts[self._keys.pop(next(iter(self._keys)))]
        return f"[shown only on {self.host} #{key}]"

    def restore(self, value: Value) -> Value:
        """Redeem tickets, for this node's screen and records. The result must not go back to the store."""
        return map_records(self._lines.put_into(value), self._restore_to)

    def _restore_to(self, record: object) -> object:
        if isinstance(record, Verdict):
            ticket = _TICKET.fullmatch(record.traceback)
            if ticket and ticket["key"] not in self._texts:
                return replace(record, traceback="", facts=[*record.facts, facts.TracebackElsewhere(ticket["host"])])
        restored = map_own_texts(record, self._redeem)
        if isinstance(restored, facts.LastOutput):  # one ticket stands for all the lines
            return facts.LastOutput([line for text in restored.lines for line in text.split("\n")])
        return restored

    def _redeem(self, text: str) -> str:
        if ticket := _TICKET.fullmatch(text):
            return self._texts.get(ticket["key"], f"{ticket['type'] or ''}[shown only on {ticket['host']}]")
        return text
