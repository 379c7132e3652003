"""Gives the `Folder` for a path or a URL. This is the one place that chooses between the two."""

import os

from trialog._errors import ConfigError
from trialog._store.bucket.folder import BucketFolder
from trialog._store.bucket.requests import Cloud
from trialog._store.disk import Disk
from trialog._store.folder import Folder
from trialog._store.urls import Url, locate


def folder_at(
    path: str | os.PathLike[str], disk: Disk | None = None, cloud: Cloud | None = None
) -> Folder:
    """The folder of a trial, which need not exist. This reads nothing."""
    try:
        place = locate(path).resolve()
    except ConfigError:
        raise
    except (TypeError, ValueError):
        raise ConfigError(f"{path!r:.80} is not a path. Name a trial's folder.") from None
    if isinstance(place, Url):
        return BucketFolder(disk or Disk(), cloud or Cloud(), place)
    return Folder(disk or Disk(), place)
