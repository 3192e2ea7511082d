"""torch takes a launcher to serve whatever store address it is given. This makes that hold for ours alone."""

import os
from collections.abc import Callable
from typing import Any

from .link import Link
from .stacks import drop_catching_frame


def steer(link: Link, joining: Callable[[int, int], None], rendezvous: Any) -> None:
    original = rendezvous._create_c10d_store

    def create_store(hostname: str, port: int, rank: int, world_size: int, *args: Any, **kwargs: Any) -> Any:
        link.safely(joining, rank, world_size)
        changes = {"TORCHELASTIC_USE_AGENT_STORE": "False"}
        if port == link.settings.store_port:
            hostname = link.settings.store_host or hostname
            changes = {"MASTER_ADDR": hostname}
        before = {key: os.environ[key] for key in changes if key in os.environ}
        os.environ.update({key: changes[key] for key in before})
        try:
            return original(hostname, port, rank, world_size, *args, **kwargs)
        except BaseException as error:
            drop_catching_frame(error)
            raise
        finally:
            os.environ.update(before)

    rendezvous._create_c10d_store = create_store
