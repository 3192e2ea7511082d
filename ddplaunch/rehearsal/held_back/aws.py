"""Holds back writes through botocore, which boto3, s3fs and smart_open use, and answers as if they were made."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ...probe.shield import Callback
from .notes import MISSED, Notes, replace

_READS: tuple[str, ...] = ("Get", "Head", "List", "Describe", "Select", "Query", "Scan", "BatchGet", "Search", "Lookup")
_READS += ("AssumeRole", "CreateToken", "CreateSession", "Decrypt")  # a read may need these first
_TAG = '"' + "0" * 32 + '"'


def _target(client: Any, operation: str, parameters: dict[str, Any]) -> str:
    if "Bucket" in parameters:
        return f"s3://{parameters['Bucket']}/{parameters.get('Key', '')}"
    return f"{client.meta.service_model.service_name}'s {operation}"


def _answer() -> dict[str, Any]:
    """Return a successful response, with the fields that a multipart upload reads from each of its calls."""
    metadata = {"HTTPStatusCode": 200, "HTTPHeaders": {}, "RetryAttempts": 0}
    parts = {"UploadId": "held-back", "CopyPartResult": {"ETag": _TAG}, "CopyObjectResult": {"ETag": _TAG}}
    return {"ResponseMetadata": metadata, "ETag": _TAG, **parts}


class Aws:
    """Patches the AWS clients. Each public method is given its library's module, once that is imported."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes

    @contextlib.contextmanager
    def _reading(self, target: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if target in self._notes.read():
                setattr(error, MISSED, target)
            raise

    def botocore(self, module: Any) -> None:
        def call(original: Callback, client: Any, operation_name: str, api_params: dict[str, Any]) -> Any:
            target = _target(client, operation_name, api_params)
            if operation_name.startswith(_READS):
                with self._reading(target):
                    return original(client, operation_name, api_params)
            self._notes.add(target)
            return _answer()

        replace(module.BaseClient, "_make_api_call", call)

    def aiobotocore(self, module: Any) -> None:
        async def call(original: Callback, client: Any, operation_name: str, api_params: dict[str, Any]) -> Any:
            target = _target(client, operation_name, api_params)
            if operation_name.startswith(_READS):
                with self._reading(target):
                    return await original(client, operation_name, api_params)
            self._notes.add(target)
            return _answer()

        replace(module.AioBaseClient, "_make_api_call", call)

    def transfers(self, module: Any) -> None:
        """On large instances boto3 would upload through a C library, past botocore."""
        if "_should_use_crt" in vars(module):
            replace(module, "_should_use_crt", lambda *_: False)
