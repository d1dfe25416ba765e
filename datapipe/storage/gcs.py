"""Google Cloud Storage."""

import os
from typing import IO, Any

from datapipe._core.extras import require
from datapipe.storage.store import ObjectStore, Stat


class GcsStore(ObjectStore):
    """Uses the default credentials. Without any, or with STORAGE_EMULATOR_HOST set, it is anonymous."""

    def __init__(self) -> None:
        client = require("google.cloud.storage", "gcp").Client
        try:
            emulated = os.environ.get("STORAGE_EMULATOR_HOST")
            self._client = client.create_anonymous_client() if emulated else client(project=None)
        except require("google.auth.exceptions", "gcp").DefaultCredentialsError:
            self._client = client.create_anonymous_client()

    def _blob(self, path: str) -> Any:
        bucket, key = self._split(path)
        return self._client.bucket(bucket).blob(key)

    def _status(self, error: Exception) -> int | None:
        return getattr(error, "code", None)

    def stat(self, path: str) -> Stat | None:
        bucket, key = self._split(path)
        blob = self._call(path, lambda: self._client.bucket(bucket).get_blob(key)) if key else None
        return blob and Stat(blob.size, str(blob.generation))

    def read(self, path: str, start: int = 0, size: int | None = None) -> bytes:
        if size == 0:
            return b""
        span = {"start": start or None} if size is None else {"start": start, "end": start + size - 1}
        blob = self._blob(path)
        return self._call(
            path, lambda: blob.download_as_bytes(**span, raw_download=True, checksum=None), {416: b""}
        )

    def _upload(self, path: str, file: IO[bytes]) -> None:
        self._blob(path).upload_from_file(file, size=file.tell(), rewind=True)

    def write_if(self, path: str, data: bytes, version: str | None) -> bool:
        def upload() -> bool:
            self._blob(path).upload_from_string(data, if_generation_match=int(version or 0))
            return True

        return self._call(path, upload, {412: False})

    def _list(self, folder: str, recursive: bool) -> list[str]:
        bucket, prefix = self._split(folder + "/")
        blobs = self._client.list_blobs(bucket, prefix=prefix, delimiter=None if recursive else "/")
        names = [blob.name for blob in blobs]
        return [name[len(prefix) :] for name in (*names, *blobs.prefixes)]

    def delete(self, path: str) -> None:
        self._call(path, self._blob(path).delete, {404: None})

    def move(self, source: str, target: str) -> None:
        def copy() -> None:
            # The client retries a copy only when told to. Ours is safe to repeat, since the source stays.
            retry = require("google.cloud.storage.retry", "gcp").DEFAULT_RETRY
            old, new, token = self._blob(source), self._blob(target), None
            while token := new.rewrite(old, token, retry=retry)[0]:
                pass  # a large object may take several requests

        self._call(source, copy)
        self.delete(source)
