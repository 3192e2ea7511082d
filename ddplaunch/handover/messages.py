"""What the command's processes tell the front. The sender then waits for `Proceed`, or to be ended."""

import os

from ..protocol.codec import Message
from ..protocol.wire import Channel


class Launch(Message):
    """A job's supervisor is about to start its ranks."""

    pid: int
    words: list[str]  # the launcher's settings as flags of ours, the script and its arguments
    stderr: list[int]  # the device and the inode of the supervisor's stderr


class ToRehearse(Message):
    """The job to rehearse. Its spec is made inside the sandbox, since the command may have written the script."""

    folder: str
    environment: dict[str, str]
    spec: str = ""  # pickled, in hex
    error: str = ""  # if the job is refused
    code: int = 0


class LaunchEnded(Message):
    code: int
    report: str = ""  # as JSON
    error: str = ""  # if the job was refused


class LauncherSignalled(Message):
    """A launcher's job has ended by a signal that the launcher passed on, as after `kill $!` in the command."""

    supervisor: int


class NotTaken(Message):
    """Ranks, or a lone process, train without us."""

    what: str
    fix: str


class Proceed(Message):
    stop_signal: int = 0  # if the user has stopped the command
    shares_stderr: bool = False  # the job's stderr is the front's, so the job leaves its last screen to the front


def stderr_identity() -> list[int]:
    status = os.fstat(2)
    return [status.st_dev, status.st_ino]


def ask(front: Channel | None, message: Message) -> Proceed | None:
    if front is None:
        return None
    front.send(message)
    return next((answer for answer in front.receive(wait=True) if isinstance(answer, Proceed)), None)


def call(path: str) -> Channel | None:
    """Connect to the front. Return None if it is out of reach, as on another node after srun."""
    try:
        return Channel.connect(path)
    except OSError:
        return None
