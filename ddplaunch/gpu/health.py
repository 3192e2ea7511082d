"""What has gone wrong with a GPU since an attempt began."""

from ..protocol.observations import GpuFault
from . import nvml


class Health:
    """One GPU's faults. Its calls may hang in the driver, so they are made outside the loop's thread."""

    def __init__(self, entry: str, uuid: str, host: str) -> None:
        self._entry, self._uuid, self._host = entry, uuid, host
        self._events = nvml.XidEvents(uuid)
        self.begin_attempt()

    def begin_attempt(self) -> None:
        self._events.take()
        self._xids: list[int] = []
        self._ecc_errors_before = nvml.uncorrected_ecc_errors(self._uuid)

    def faults(self) -> list[GpuFault]:
        self._xids = list(dict.fromkeys([*self._xids, *self._events.take()]))
        found = [("xid", xid) for xid in self._xids]
        before, now = self._ecc_errors_before, nvml.uncorrected_ecc_errors(self._uuid)
        if before is not None and now is not None and now > before:
            found.append(("ecc", now - before))
        if action := nvml.recovery_action(self._uuid):
            found.append(("recovery", action))
        if nvml.is_lost(self._uuid):
            found.append(("lost", 0))
        return [GpuFault(self._entry, self._host, self._uuid, kind, number) for kind, number in found]
