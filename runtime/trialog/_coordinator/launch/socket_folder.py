"""The private temporary folder in which local workers find their coordinator's socket."""

import os
import shutil
import tempfile
from pathlib import Path

import zmq

from trialog._coordinator.launch.transport import Transport
from trialog._errors import StorageError
from trialog._store.disk import Disk, writing

_LONGEST_TEMP = 60  # A socket's whole path may be little over 100 bytes.


class SocketFolder:
    """Creates the folder, and makes the transport listen at `address` in it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        temp = tempfile.gettempdir()
        self._temp = Path(temp if len(os.fsencode(temp)) <= _LONGEST_TEMP else "/tmp")
        with writing(self._temp):
            self.path = self._make()
        self.address = self._listen()

    def repair(self) -> None:
        """Listen again if the temporary folder was emptied. Workers keep trying the same path."""
        with writing(self.path):
            if Disk().exists(self.path / "socket") and self._is_ours():
                return
            self._temp.mkdir(parents=True, exist_ok=True)
            self.path.mkdir(0o700, exist_ok=True)
            if not self._is_ours():
                self.path = self._make()
        self.address = self._listen()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _make(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="trialog-", dir=self._temp))

    def _is_ours(self) -> bool:
        """Whether this user owns the folder. Once it is removed, any user may take its name."""
        return self.path.lstat().st_uid == os.geteuid()

    def _listen(self) -> str:
        try:
            return self._transport.listen(f"ipc://{self.path}/socket")
        except zmq.ZMQError as error:
            raise StorageError(
                f"Cannot make a socket in {self.path}: {error.strerror}. "
                "Set TMPDIR to a local folder in which this user may write."
            ) from None
