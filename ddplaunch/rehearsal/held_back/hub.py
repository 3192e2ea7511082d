"""Holds back writes to the Hugging Face Hub, and answers each as if it had been made."""

import contextlib
import functools
import inspect
import os
from concurrent.futures import Future
from typing import Any

from ...probe.shield import Callback
from .notes import MISSED, Notes, replace

_WRITES = (  # the beginnings of methods' names
    *("create_", "upload_", "preupload_", "delete_", "permanently_", "update_", "move_", "super_squash", "duplicate_"),
    *("copy_", "batch_", "merge_", "comment_", "edit_", "rename_", "change_", "add_", "set_", "restart_", "pause_"),
    *("request_", "run_job", "run_uv_job"),
)
_COMMITS = ("create_commit", "upload_file", "upload_folder", "delete_file", "delete_files", "delete_folder")
_NO_COMMIT = "0" * 40
_ON_THE_HUB = " on the Hub"


class Hub:
    """Patches huggingface_hub. Each public method is given one of its modules, once that is imported."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes

    def api(self, module: Any) -> None:
        for name in [name for name in vars(module.HfApi) if name.startswith(_WRITES)]:
            replace(module.HfApi, name, functools.partial(self._write, module, name))
            if name in vars(module):  # `huggingface_hub.upload_file` is a method of one instance
                setattr(module, name, getattr(module.api, name))

    def _write(self, module: Any, name: str, original: Callback, api: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(api, *args, **kwargs).arguments
        source = given.get("path_or_fileobj") or given.get("folder_path")
        if isinstance(source, str | os.PathLike) and not os.path.exists(os.path.expanduser(source)):
            raise ValueError(f"{name}: there is nothing at {source}")  # as it would in a real run
        repo = str(given.get("repo_id") or given.get("bucket_id") or "")
        if repo and "/" not in repo:
            owner = "rehearsal"
            with contextlib.suppress(Exception):  # there may be no token, or no network
                owner = api.whoami(token=given.get("token"))["name"]
            repo = f"{owner}/{repo}"
        self._notes.add(f"{'uploads to ' + repo if repo else name}{_ON_THE_HUB}")
        kind = given.get("repo_type") or "model"
        url = f"{api.endpoint}/{'' if kind == 'model' else kind + 's/'}{repo}"
        result = None
        if name == "create_repo":
            result = module.RepoUrl(url, endpoint=api.endpoint)
        elif name in _COMMITS:
            own = {"_endpoint": api.endpoint} if "_endpoint" in module.CommitInfo.__dataclass_fields__ else {}
            texts = {"commit_message": given.get("commit_message") or "", "commit_description": ""}
            result = module.CommitInfo(commit_url=f"{url}/commit/{_NO_COMMIT}", oid=_NO_COMMIT, **texts, **own)
        if not given.get("run_as_future"):
            return result
        future = Future[Any]()
        future.set_result(result)
        return future

    def login(self, module: Any) -> None:
        """Make `login` set HF_TOKEN only, since the real one would overwrite the user's stored token."""

        def log_in(_: Callback, /, token: str | None = None, **__: Any) -> None:
            if token:
                os.environ["HF_TOKEN"] = token

        replace(module, "login", log_in)

    def errors(self, module: Any) -> None:
        replace(module, "hf_raise_for_status", self._raise_for_status)

    def _raise_for_status(self, original: Callback, /, response: Any, *args: Any, **kwargs: Any) -> None:
        """A repository that was only said to be made must look empty, since `push_to_hub` asks it for a model card."""
        notes = self._notes.read() if response.status_code in (401, 404) else []
        repos = (note.removesuffix(_ON_THE_HUB).rpartition(" ")[2] for note in notes if note.endswith(_ON_THE_HUB))
        repo = next((repo for repo in repos if f"/{repo}/" in f"{str(response.url).partition('?')[0]}/"), "")
        if repo and "/resolve/" in str(response.url):
            response.status_code, response.headers["X-Error-Code"] = 404, "EntryNotFound"
        try:
            original(response, *args, **kwargs)
        except Exception as error:
            if repo:
                setattr(error, MISSED, repo + _ON_THE_HUB)
            raise
