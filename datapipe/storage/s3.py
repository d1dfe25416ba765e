"""Amazon S3, and stores that speak its protocol."""

import os
from typing import IO, Any

from datapipe._core.extras import require
from datapipe.storage.store import POOLED_CONNECTIONS, ObjectStore, Stat, cause_of

_ATTEMPTS = 8
_BAD_CREDENTIALS = ("ExpiredToken", "InvalidToken", "InvalidAccessKeyId", "SignatureDoesNotMatch")
_LOG_IN = "run `aws configure`, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"


class S3Store(ObjectStore):
    """Uses boto3's settings, AWS_ENDPOINT_URL among them. Without credentials it is anonymous.

    With DATAPIPE_S3_REQUESTER_PAYS=1 it agrees to pay for its requests.
    """

    def __init__(self) -> None:
        self._boto3 = require("boto3", "aws")
        self._botocore = require("botocore", "aws")
        pays = os.environ.get("DATAPIPE_S3_REQUESTER_PAYS", "") not in ("", "0")
        self._payer = {"RequestPayer": "requester"} if pays else {}
        self._connect()

    def _connect(self) -> None:
        try:
            session = self._boto3.Session()
            anonymous = session.get_credentials() is None
            config = require("botocore.config", "aws").Config(
                retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
                max_pool_connections=POOLED_CONNECTIONS,
                signature_version=self._botocore.UNSIGNED if anonymous else None,
                response_checksum_validation="when_required",  # an object's checksum says nothing of a range
            )
            self._client = session.client("s3", config=config)
        except (self._botocore.exceptions.BotoCoreError, ValueError) as error:
            raise OSError(
                f"The AWS settings or credentials cannot be used: {cause_of(error)}. Correct the variables "
                "that begin with AWS_, or the files in ~/.aws."
            ) from error
        self._anonymous = anonymous

    def _renew_credentials(self) -> bool:
        # The search for credentials can fail for a moment, as on a worker that has just started.
        if self._anonymous:
            self._connect()
        return not self._anonymous

    def _object(self, path: str) -> dict[str, str]:
        bucket, key = self._split(path)
        return {"Bucket": bucket, "Key": key, **self._payer}

    def _status(self, error: Exception) -> int | None:
        # The answer to a HEAD has no body that could say SlowDown.
        is_head = getattr(error, "operation_name", None) == "HeadObject"
        if _code_of(error) == ("503" if is_head else "SlowDown"):
            return 429
        response = getattr(error, "response", None) or {}
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")

    def _advice(self, error: Exception) -> str | None:
        if _code_of(error) in _BAD_CREDENTIALS:
            return f"Your credentials are wrong or have expired: {_LOG_IN}."
        if self._status(error) not in (401, 403):
            return None
        if self._anonymous:
            return f"No credentials were found, so the request was anonymous: {_LOG_IN}."
        advice = "Check your credentials, and that they allow the use of this bucket."
        if not self._payer:  # S3 does not say when this is the cause
            advice += " For a requester-pays bucket, set DATAPIPE_S3_REQUESTER_PAYS=1."
        return advice

    def stat(self, path: str) -> Stat | None:
        if not self._split(path)[1]:
            return None
        head = self._call(path, lambda: self._client.head_object(**self._object(path)), {404: None})
        return None if head is None else Stat(head["ContentLength"], head["ETag"])

    def read(self, path: str, start: int = 0, size: int | None = None) -> bytes:
        if size == 0:
            return b""
        last = "" if size is None else start + size - 1
        errors = self._botocore.exceptions

        def get(attempts: int = _ATTEMPTS) -> bytes:
            # boto3 retries a request, but not a body that breaks off.
            try:
                return self._client.get_object(**self._object(path), Range=f"bytes={start}-{last}")[
                    "Body"
                ].read()
            except (errors.IncompleteReadError, errors.ResponseStreamingError, errors.ReadTimeoutError):
                if attempts == 1:
                    raise
                return get(attempts - 1)

        return self._call(path, get, {416: b""})

    def _upload(self, path: str, file: IO[bytes]) -> None:
        file.seek(0)
        self._client.upload_fileobj(_Unclosed(file), *self._split(path), ExtraArgs=dict(self._payer))

    def write_if(self, path: str, data: bytes, version: str | None) -> bool:
        lost = {409: False, 412: False}
        condition = {"IfNoneMatch": "*"}
        if version is not None:
            lost[404] = False
            condition = {"IfMatch": version}

        def put() -> bool:
            self._client.put_object(**self._object(path), Body=data, **condition)
            return True

        return self._call(path, put, lost)

    def _list(self, bucket: str, prefix: str, recursive: bool) -> dict[str, Stat | None]:
        options = {"Bucket": bucket, "Prefix": prefix, **self._payer}
        if not recursive:
            options["Delimiter"] = "/"
        entries: dict[str, Stat | None] = {}
        for page in self._client.get_paginator("list_objects_v2").paginate(**options):
            entries.update({item["Prefix"]: None for item in page.get("CommonPrefixes", ())})
            entries.update(
                {item["Key"]: Stat(item["Size"], item["ETag"]) for item in page.get("Contents", ())}
            )
        return entries

    def delete(self, path: str) -> None:
        self._call(path, lambda: self._client.delete_object(**self._object(path)), {404: None})

    def delete_if(self, path: str, version: str) -> None:
        def delete() -> None:
            self._client.delete_object(**self._object(path), IfMatch=version)

        stat = self.stat(path)  # some stores ignore the condition
        if stat and stat.version == version:
            self._call(path, delete, {404: None, 409: None, 412: None})

    def move(self, source: str, target: str) -> None:
        bucket, key = self._split(source)

        def copy() -> None:
            self._client.copy(
                {"Bucket": bucket, "Key": key}, *self._split(target), ExtraArgs=dict(self._payer)
            )

        self._call(source, copy)
        self.delete(source)


class _Unclosed:
    """A file that boto3 cannot close, so that a failed upload can be repeated."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def close(self) -> None:
        pass


def _code_of(error: Exception) -> str | None:
    response = getattr(error, "response", None) or {}
    return response.get("Error", {}).get("Code")
