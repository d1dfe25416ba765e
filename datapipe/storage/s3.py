"""Amazon S3, and stores that speak its protocol."""

from typing import IO, Any

from datapipe._core.extras import require
from datapipe.storage.store import CONNECTIONS, ObjectStore, Stat

_ATTEMPTS = 8


class S3Store(ObjectStore):
    """Uses boto3's settings, AWS_ENDPOINT_URL among them. Without credentials it is anonymous."""

    def __init__(self) -> None:
        session = require("boto3", "aws").Session()
        botocore = require("botocore", "aws")
        config = require("botocore.config", "aws").Config(
            retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
            max_pool_connections=CONNECTIONS,
            signature_version=None if session.get_credentials() else botocore.UNSIGNED,
            response_checksum_validation="when_required",  # a whole object's checksum says nothing of a range
        )
        self._client = session.client("s3", config=config)
        errors = botocore.exceptions
        self._broken_body = (
            errors.IncompleteReadError,
            errors.ResponseStreamingError,
            errors.ReadTimeoutError,
        )

    def _object(self, path: str) -> dict[str, str]:
        return dict(zip(("Bucket", "Key"), self._split(path)))

    def _status(self, error: Exception) -> int | None:
        response = getattr(error, "response", None) or {}
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")

    def stat(self, path: str) -> Stat | None:
        if not self._split(path)[1]:
            return None
        head = self._call(path, lambda: self._client.head_object(**self._object(path)), {404: None})
        return head and Stat(head["ContentLength"], head["ETag"])

    def read(self, path: str, start: int = 0, size: int | None = None) -> bytes:
        if size == 0:
            return b""
        span = f"bytes={start}-{'' if size is None else start + size - 1}"

        def get(attempts: int = _ATTEMPTS) -> bytes:
            # boto3 retries a request, but not a body that breaks off.
            try:
                return self._client.get_object(**self._object(path), Range=span)["Body"].read()
            except self._broken_body:
                if attempts == 1:
                    raise
                return get(attempts - 1)

        return self._call(path, get, {416: b""})

    def _upload(self, path: str, file: IO[bytes]) -> None:
        file.seek(0)
        self._client.upload_fileobj(file, *self._split(path))

    def write_if(self, path: str, data: bytes, version: str | None) -> bool:
        condition: dict[str, Any] = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        request = {**self._object(path), "Body": data, **condition}
        lost = {409: False, 412: False} | ({} if version is None else {404: False})
        return bool(self._call(path, lambda: self._client.put_object(**request), lost))

    def _list(self, folder: str, recursive: bool) -> list[str]:
        bucket, prefix = self._split(folder + "/")
        options = {} if recursive else {"Delimiter": "/"}
        names = []
        for page in self._client.get_paginator("list_objects_v2").paginate(
            Bucket=bucket, Prefix=prefix, **options
        ):
            names += [item["Key"] for item in page.get("Contents", ())]
            names += [item["Prefix"] for item in page.get("CommonPrefixes", ())]
        return [name[len(prefix) :] for name in names]

    def delete(self, path: str) -> None:
        self._call(path, lambda: self._client.delete_object(**self._object(path)), {404: None})

    def move(self, source: str, target: str) -> None:
        self._call(source, lambda: self._client.copy(self._object(source), *self._split(target)))
        self.delete(source)
