import os
import shutil
import uuid
from unittest import mock

import pytest

from support import minio
from trialog._coordinator.runtime import Coordinator
from trialog._store.bucket.requests import Bucket, Cloud
from trialog._store.urls import locate


@pytest.fixture(scope="session")
def port(tmp_path_factory):
    try:
        minio.program()
    except minio.NoMinio as reason:
        pytest.skip(str(reason))
    with minio.serving(tmp_path_factory.mktemp("minio")) as port:
        yield port


class Place:
    """A new prefix in the bucket, and the cache of the machine that uses it."""

    def __init__(self, cache):
        self.url, self.cache = f"s3://{minio.BUCKET}/{uuid.uuid4().hex}", cache

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    def bucket(self, name):
        return Bucket(Cloud(), locate(self / name))

    def lose_machine(self):
        shutil.rmtree(self.cache, ignore_errors=True)


@pytest.fixture
def place(port, tmp_path):
    with mock.patch.dict(os.environ):
        minio.use(port, tmp_path / "cache")
        yield Place(tmp_path / "cache")


@pytest.fixture
def as_other_processes(monkeypatch):
    """Let the shared runtime open one trial twice. Each further runtime would import torch."""
    monkeypatch.setattr(Coordinator, "_refuse_if_open", lambda *_: None)


@pytest.fixture
def proxy(place, port):
    """From here on, all requests pass through a proxy."""
    with minio.Proxy(port) as proxy:
        minio.use(proxy.port, place.cache)
        yield proxy
