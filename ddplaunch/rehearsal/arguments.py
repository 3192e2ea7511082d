"""Changes the arguments that a script passes to a hooked function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ..probe.shield import Callback, drop_own_frames, transparent


def changing(**changes: Callable[[Any], Any]) -> Callable[..., Callback]:
    """Return a hook's `wrap` that passes each named argument, or its default, through the function given for it."""

    def replace(original: Callback, *_: object) -> Callback:
        signature = inspect.signature(original)

        @transparent
        @functools.wraps(original)
        def changed(*args: Any, **kwargs: Any) -> Any:
            try:
                given = signature.bind(*args, **kwargs)
                for name in changes.keys() & signature.parameters.keys():
                    given.arguments[name] = changes[name](given.arguments.get(name, signature.parameters[name].default))
                return original(*given.args, **given.kwargs)
            except BaseException as error:
                drop_own_frames(error)
                raise

        return changed

    return replace
