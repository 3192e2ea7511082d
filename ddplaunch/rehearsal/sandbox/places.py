"""The paths that are not guarded: the kernel's, the caches, and the rehearsal's own."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...checkpoints.formats import is_within
from .mounts import KERNELS_FOLDERS

# Names of POSIX shared memory, which torch, NCCL, CUDA, OpenMP and Python make and remove all the time.
_SHARED_MEMORY = ("torch_", "nccl-", "cuda", "sem.", "psm_", "pym-", "__KMP_")
_HUB_VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE")
_HUB_ENTRIES = ("models--", "datasets--", "spaces--", "kernels--", ".locks")
# A variable may name a folder that also holds runs, as in TRANSFORMERS_CACHE=/scratch/me.
_CACHE_NAME = re.compile("cache|hugging|triton|inductor|extensions|matplotlib|(?<![a-z])(hf|hub|mpl)(?![a-z])", re.I)


def dataset_cache(environ: Mapping[str, str]) -> str:
    return _real(environ.get("HF_DATASETS_CACHE") or f"{_hub_home(environ)}/datasets")


def _cache_home(environ: Mapping[str, str]) -> str:
    return environ.get("XDG_CACHE_HOME") or "~/.cache"


def _hub_home(environ: Mapping[str, str]) -> str:
    return environ.get("HF_HOME") or f"{_cache_home(environ)}/huggingface"


def _real(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def cache_folders(environ: Mapping[str, str], working_folder: str) -> list[str]:
    """List the caches of docs/smoke-test.md. The rest of ~/.cache and $HF_HOME is guarded: some trainers save there."""
    cache, hub = _cache_home(environ), _hub_home(environ)
    torch, config = environ.get("TORCH_HOME") or f"{cache}/torch", environ.get("XDG_CONFIG_HOME") or "~/.config"
    folders = [f"{hub}/{name}" for name in ("hub", "datasets", "xet", "assets", "modules", "metrics", "evaluate")]
    folders += [f"{torch}/hub", f"{torch}/kernels", "~/.triton", "~/.nv"]
    folders += [f"{cache}/{name}" for name in ("torch_extensions", "matplotlib", "fontconfig", "pip", "uv")]
    folders += [f"{config}/matplotlib", f"{config}/Ultralytics"]
    variables = [*_HUB_VARIABLES, "HF_DATASETS_CACHE", "MPLCONFIGDIR"]
    variables += ["TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"]
    named = filter(None, map(environ.get, variables))
    folders += [folder for folder in named if _CACHE_NAME.search(os.path.basename(folder.rstrip(os.sep)))]
    real = dict.fromkeys(_real(folder) for folder in folders if not os.path.expanduser(folder).startswith("~"))
    return [folder for folder in real if not any(is_within(held, folder) for held in (working_folder, _real("~")))]


def hub_prefixes(environ: Mapping[str, str]) -> tuple[str, ...]:
    """Return the prefixes of the Hub's downloads, which identify them even in a folder that holds other things."""
    folders = filter(None, map(environ.get, _HUB_VARIABLES))
    return tuple(os.path.join(_real(folder), entry) for folder in folders for entry in _HUB_ENTRIES)


@dataclass
class Places:
    overlay: str = ""  # the working folder, if it has an overlay
    caches: list[str] = field(default_factory=list)
    dataset_cache: str = ""  # the one cache that a shortened pass may fill
    hub_prefixes: tuple[str, ...] = ()
    own: list[str] = field(default_factory=list)

    def is_in_dataset_cache(self, path: str) -> bool:
        return self.dataset_cache in self.caches and is_within(path, self.dataset_cache)

    def is_overlaid(self, path: str) -> bool:
        return bool(self.overlay) and is_within(path, self.overlay) and not self._is_a_passage(path)

    def _is_a_passage(self, path: str) -> bool:
        return any(is_within(path, folder) for folder in (*self.own, *self.caches))

    def is_free(self, path: str) -> bool:
        """Whether writes to this path are neither guarded nor noted."""
        if self.is_in_dataset_cache(path):
            return False
        if self._is_a_passage(path) or self.is_overlaid(path) or path.startswith(self.hub_prefixes):
            return True
        if path.startswith("/dev/shm/"):
            return path.removeprefix("/dev/shm/").startswith(_SHARED_MEMORY) and path.count("/") == 3
        return path.startswith(KERNELS_FOLDERS)
