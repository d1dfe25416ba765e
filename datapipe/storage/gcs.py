"""Google Cloud Storage."""

import os
from typing import IO, Any

from datapipe._core.extras import require
from datapipe.storage.store import POOLED_CONNECTIONS, ObjectStore, Stat, cause_of

# The timeout is for sending a whole chunk, and a retry sends it all again. These allow a link of 0.25 Mbit/s.
_UPLOAD_CHUNK_BYTES = 8 << 20
_UPLOAD_TIMEOUT_SECONDS = 300
_UPLOAD_RETRY_SECONDS = 900
# With these statuses a server may mean that it cannot move objects. A copy then gives the real verdict.
_CANNOT_MOVE = dict.fromkeys((400, 403, 404, 405, 501))
_LOG_IN = "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a key file"


class GcsStore(ObjectStore):
    """Uses the default credentials. Without any, or with STORAGE_EMULATOR_HOST set, it is anonymous.

    DATAPIPE_BILLING_PROJECT names the project that pays for its requests.
    """

    def __init__(self) -> None:
        self._storage = require("google.cloud.storage", "gcp")
        self._auth = require("google.auth", "gcp")
        self._retry = require("google.cloud.storage.retry", "gcp").DEFAULT_RETRY
        self._billing_project = os.environ.get("DATAPIPE_BILLING_PROJECT") or None
        self._connect(self._find_credentials())

    def _find_credentials(self) -> Any:
        if os.environ.get("STORAGE_EMULATOR_HOST"):
            return None
        try:
            return self._auth.default(scopes=self._storage.Client.SCOPE)[0]
        except self._auth.exceptions.DefaultCredentialsError as error:
            named = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
            if named:
                raise OSError(
                    f"GOOGLE_APPLICATION_CREDENTIALS names {named}, which cannot be used: {cause_of(error)}. "
                    "Correct the variable, or unset it."
                ) from error
            return None

    def _connect(self, credentials: Any) -> None:
        anonymous = credentials is None
        options = {}
        if anonymous:
            credentials = require("google.auth.credentials", "gcp").AnonymousCredentials()
            options["max_refresh_attempts"] = 0  # a failed refresh would hide the server's refusal
        session = require("google.auth.transport.requests", "gcp").AuthorizedSession(credentials, **options)
        adapter = require("requests.adapters", "gcp").HTTPAdapter(pool_maxsize=POOLED_CONNECTIONS)
        for scheme in ("https://", "http://"):
            session.mount(scheme, adapter)
        session.configure_mtls_channel()  # as the client does with a session of its own making
        self._client = self._storage.Client(project=None, credentials=credentials, _http=session)
        self._anonymous = anonymous

    def _renew_credentials(self) -> bool:
        # The search for credentials can fail for a moment, as on a worker that has just started.
        if self._anonymous:
            credentials = self._find_credentials()
            if credentials is not None:
                self._connect(credentials)
        return not self._anonymous

    def _bucket(self, name: str) -> Any:
        return self._client.bucket(name, user_project=self._billing_project)

    def _blob(self, path: str) -> Any:
        bucket, key = self._split(path)
        return self._bucket(bucket).blob(key)

    def _status(self, error: Exception) -> int | None:
        last = getattr(error, "cause", None) or error  # the client wraps the last error of its retries
        response = getattr(last, "response", None)
        return getattr(last, "code", None) or getattr(response, "status_code", None)

    def _advice(self, error: Exception) -> str | None:
        if "requester pays" in str(error).lower():
            return "Set DATAPIPE_BILLING_PROJECT to the Google Cloud project that is to pay for the requests."
        refused = self._status(error) in (401, 403)
        if refused and self._anonymous:
            return f"No credentials were found, so the request was anonymous: {_LOG_IN}."
        if isinstance(error, self._auth.exceptions.RefreshError):
            return f"Your credentials have expired or were revoked: {_LOG_IN}."
        if refused:
            return "Check your credentials, and that their account may use this bucket."
        return None

    def stat(self, path: str) -> Stat | None:
        bucket, key = self._split(path)
        if not key:
            return None
        blob = self._call(path, lambda: self._bucket(bucket).get_blob(key))
        return None if blob is None else _stat_of(blob)

    def read(self, path: str, start: int = 0, size: int | None = None) -> bytes:
        if size == 0:
            return b""
        span = {"start": start or None} if size is None else {"start": start, "end": start + size - 1}

        def download() -> bytes:
            # In one piece, since the client otherwise copies 8 kB at a time.
            return self._blob(path).download_as_bytes(
                **span, raw_download=True, checksum=None, single_shot_download=True
            )

        return self._call(path, download, {416: b""})

    def _upload(self, path: str, file: IO[bytes]) -> None:
        blob = self._blob(path)
        blob.chunk_size = _UPLOAD_CHUNK_BYTES
        blob.upload_from_file(
            file,
            size=file.seek(0, os.SEEK_END),
            rewind=True,
            timeout=_UPLOAD_TIMEOUT_SECONDS,
            retry=self._retry.with_timeout(_UPLOAD_RETRY_SECONDS),
        )

    def write_if(self, path: str, data: bytes, version: str | None) -> bool:
        def upload() -> bool:
            self._blob(path).upload_from_string(data, if_generation_match=int(version or 0))
            return True

        return self._call(path, upload, {412: False})

    def _list(self, bucket: str, prefix: str, recursive: bool) -> dict[str, Stat | None]:
        listing = self._bucket(bucket).list_blobs(prefix=prefix, delimiter=None if recursive else "/")
        objects = {blob.name: _stat_of(blob) for blob in listing}
        return {**dict.fromkeys(listing.prefixes), **objects}

    def delete(self, path: str) -> None:
        self._call(path, lambda: self._blob(path).delete(), {404: None})

    def delete_if(self, path: str, version: str) -> None:
        def delete() -> None:
            self._blob(path).delete(if_generation_match=int(version))

        self._call(path, delete, {404: None, 412: None})

    def move(self, source: str, target: str) -> None:
        bucket, key = self._split(target)

        # The client retries these requests only when told to. Repeating them does no harm.
        def rename() -> Any:
            return self._bucket(bucket).move_blob(self._blob(source), key, retry=self._retry)

        def copy() -> None:
            old, new = self._blob(source), self._blob(target)
            token = new.rewrite(old, retry=self._retry)[0]
            while token:  # a large object may take several requests
                token = new.rewrite(old, token, retry=self._retry)[0]

        # A moved object leaves no deleted copy behind, which soft delete would bill for a week.
        if self._split(source)[0] == bucket and self._call(source, rename, _CANNOT_MOVE):
            return
        self._call(source, copy)
        self.delete(source)


def _stat_of(blob: Any) -> Stat:
    return Stat(blob.size, str(blob.generation))
