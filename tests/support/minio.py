"""A real MinIO on loopback, and a proxy that misbehaves in front of it.

Clients always get credentials and an endpoint, or obstore would ask a cloud metadata address.
"""

import collections
import contextlib
import fcntl
import http.client
import http.server
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from support import wait_for

BUCKET, KEY_ID, SECRET = "trials", "test-key-id", "test-secret-key"
FETCHED = Path(sys.prefix, "minio")


class NoMinio(Exception):
    pass


def program():
    """The path of `minio`. If there is none, it is fetched from conda-forge."""
    if found := shutil.which("minio"):
        return found
    if not (installer := next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)):
        raise NoMinio("there is no minio on PATH, and no micromamba to fetch it with")
    with FETCHED.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (FETCHED / "bin" / "minio").exists():
            channel = "--override-channels", "-c", "conda-forge"
            command = [installer, "create", "-qy", "-p", FETCHED, *channel, "minio-server"]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise NoMinio(f"minio-server could not be fetched: {done.stderr[-300:]}")
    return FETCHED / "bin" / "minio"


def variables(port):
    return {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ALLOW_HTTP": "true",
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def serving(folder):
    """Run MinIO on a folder, with one bucket, and yield its port."""
    (folder / "data" / BUCKET).mkdir(parents=True)
    environment = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": KEY_ID,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    port = free_port()
    command = [program(), "server", folder / "data", "--quiet", "--address", f"127.0.0.1:{port}"]
    with (
        (folder / "minio.log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            wait_for(lambda: server.poll() is not None or _is_ready(port))
            assert server.poll() is None, (folder / "minio.log").read_text()
            yield port
        finally:
            server.kill()


def _is_ready(port):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    with contextlib.suppress(OSError), contextlib.closing(connection):
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False


def use(port, cache, environment=os.environ):
    """Point an environment at a server and a cache, and at nothing else."""
    for name in [
        each
        for each in environment
        if each.upper().startswith("AWS_") or each.upper().endswith("_PROXY")
    ]:
        del environment[name]
    environment.update(variables(port), TRIALOG_CACHE=str(cache))


Request = collections.namedtuple("Request", "method path size time")


class Proxy(http.server.ThreadingHTTPServer):
    """Passes requests on to `upstream`, and lists them in `seen`.

    `fault(method, path)` may return a status to answer with in place of the server, or "lose" to
    pass the request on and drop its answer, "slow" to delay it, or "accept" to turn a 412 into 200.
    """

    request_queue_size = 128

    def __init__(self, upstream, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.delay, self.seen = upstream, delay, []
        self.fault = lambda method, path: None
        self.port = self.server_address[1]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def misbehave(self, rate, seed=0):
        """Choose a fault for that share of the requests, and return how often each was chosen."""
        chance, chosen = random.Random(seed), collections.Counter()
        faults = "lose", "slow", 409, 500, 503

        def fault(method, path):
            if chance.random() < rate:
                chosen[each := faults[chosen.total() % len(faults)]] += 1
                return each
            return None

        self.fault = fault
        return chosen

    def puts(self, part):
        return [each for each in self.seen if each.method == "PUT" and part in each.path]

    def handle_error(self, request, client_address):
        """Say nothing, since the tests kill clients in mid-request."""


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy = self.server
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            self.close_connection = True
            return
        proxy.seen.append(Request(self.command, self.path, size, time.monotonic()))
        fault = proxy.fault(self.command, self.path)
        time.sleep(proxy.delay + 0.2 * (fault == "slow"))
        if isinstance(fault, int):
            self.answer(fault, [], b"")
            return
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.upstream)) as server:
            server.request(self.command, self.path, body, dict(self.headers))
            response = server.getresponse()
            status, headers, data = response.status, response.getheaders(), response.read()
        if fault == "lose":
            self.close_connection = True
        elif fault == "accept" and status == 412:
            self.answer(200, [("ETag", '"0"')], b"")
        else:
            self.answer(status, headers, data)

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
