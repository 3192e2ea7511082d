"""Starts the probe through PYTHONPATH, so a rank's command stays `python -u script.py`, with no frame of ours.

Any interpreter may run this file, so it keeps to old syntax and lets the script run whatever happens here.
"""

import os
import sys


def _boot() -> None:
    from importlib.machinery import ModuleSpec, PathFinder
    from importlib.util import module_from_spec

    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if folder != here]
    sys.path_importer_cache.pop(here, None)
    settings = os.environ.pop("_DDPLAUNCH_BOOT", None) or globals().get("CHILD_SETTINGS")
    is_in_command = not settings and "_DDPLAUNCH_COMMAND" in os.environ  # any Python in it may be the launcher
    holds_back = "_DDPLAUNCH_HELD_BACK" in os.environ  # a rehearsal's rank has started this Python
    if "PYTHONPATH" in os.environ and not (is_in_command or holds_back):
        others = [folder for folder in os.environ.pop("PYTHONPATH").split(os.pathsep) if folder != here]
        if others:
            os.environ["PYTHONPATH"] = os.pathsep.join(others)

    hidden = PathFinder.find_spec("sitecustomize") if __name__ == "sitecustomize" else None
    if hidden and hidden.loader:
        sys.modules[__name__] = module_from_spec(hidden)
        try:
            hidden.loader.exec_module(sys.modules[__name__])
        except Exception as error:
            sys.stderr.write("Error in sitecustomize: " + repr(error) + "\n")

    has_begun = "_ddplaunch.rank.bootstrap" in sys.modules or "_ddplaunch.handover.hooks" in sys.modules
    if (settings or is_in_command or holds_back) and sys.version_info[:2] >= (3, 10) and not has_begun:
        # The package gets a private name: the ranks may have no ddplaunch installed, or another version of it.
        package = ModuleSpec("_ddplaunch", None, is_package=True)
        package.submodule_search_locations = [os.path.dirname(os.path.dirname(here))]
        sys.modules.setdefault("_ddplaunch", module_from_spec(package))
        if holds_back:
            __import__("_ddplaunch.rehearsal.held_back.hooks", fromlist=["install_inherited"]).install_inherited()
        if is_in_command:
            __import__("_ddplaunch.handover.hooks", fromlist=["install"]).install()
        elif settings:
            __import__("_ddplaunch.rank.bootstrap", fromlist=["main"]).main(settings)


try:
    _boot()
except KeyboardInterrupt:
    os._exit(130)
