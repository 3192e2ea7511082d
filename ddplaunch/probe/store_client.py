"""torch takes a launcher to serve whatever store address it is given. This makes that hold for ours alone."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from .connection import Connection
from .shield import Callback, Shield, transparent


class StoreClient:
    """Stands around torch's making of a TCPStore, on the thread that joins a group."""

    def __init__(self, connection: Connection, shield: Shield, joining: Callable[..., None]) -> None:
        self._connection, self._shield, self._joining = connection, shield, joining

    @transparent
    def create_store(self, original: Callback, /, *args: Any, **kwargs: Any) -> Any:
        args, changes = self._shield.safely(self._plan, *args) or (args, {})
        before = {key: os.environ.get(key) for key in changes}
        _set_variables(changes)
        try:
            return original(*args, **kwargs)
        finally:
            _set_variables(before)

    def _plan(self, host: str, port: int, rank: int, world: int, *more: Any) -> tuple[tuple[Any, ...], dict[str, str]]:
        """The arguments to pass on, and the variables to change meanwhile."""
        self._joining(rank, world, *more[:1])
        changes = {"TORCHELASTIC_USE_AGENT_STORE": "False"}
        if port == self._connection.settings.store_port:
            host = self._connection.settings.store_host or host
            # A recent torch connects to the launcher's store only at the very address that these two name.
            changes = {"MASTER_ADDR": host, "MASTER_PORT": str(port)}
        return (host, port, rank, world, *more), changes


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for key, value in variables.items():
        if value is None:
            os.environ.pop(key, None)
        else:
            os.environ[key] = value
