"""The one exception that reaches the user, as a message and an exit code."""

USAGE = 2
NOT_EXECUTABLE = 126
NOT_FOUND = 127


class LaunchError(Exception):
    def __init__(self, message: str, exit_code: int = USAGE) -> None:
        super().__init__(message)
        self.exit_code = exit_code
