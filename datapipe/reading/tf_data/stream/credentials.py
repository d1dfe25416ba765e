"""TensorFlow reads `gs://` with a client of its own, which knows fewer ways to sign in than Python's."""

import json
import os
from pathlib import Path

from datapipe._core.notices import warn

_USABLE_KEYS = {"refresh_token", "private_key"}


def out_of_reach_advice(path: str) -> str:
    """What to look at when TensorFlow cannot read a file that Python could."""
    if not path.startswith("gs://"):
        return "If the workers cannot see this path, put the dataset on a shared disk or in gs://."
    return (
        "TensorFlow signs in by itself: with the machine's service account, a service account key or a user's "
        "login, and never with federated or impersonated credentials. It cannot read a requester-pays bucket. "
        "In those cases use load, or copy the dataset first."
    )


def warn_of_unusable_credentials(path: str) -> None:
    """Only a warning, since the workers that read may have other credentials than this process."""
    if not path.startswith("gs://"):
        return
    gcloud_folder = Path(os.environ.get("CLOUDSDK_CONFIG") or "~/.config/gcloud").expanduser()
    default = gcloud_folder / "application_default_credentials.json"
    file = Path(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or default)
    try:
        credentials = dict(json.loads(file.read_bytes()))
    except (OSError, TypeError, ValueError):
        return  # Python's client reports a file that nobody can use
    if _USABLE_KEYS.isdisjoint(credentials):
        warn(
            f"TensorFlow cannot use the credentials in {file}, which are of the type "
            f"{credentials.get('type')!r}. Unless its workers have others, stream will fail to read {path}. "
            "Use load, or sign in with a service account or as a user."
        )
