"""The coordinator's socket and a worker's connection to it, over real sockets and with no Ray."""

import contextlib
import os
import pickle
import random
import select
import signal
import socket
import subprocess
import sys

import attrs
import pytest
import trio
import trio.testing
import zmq
from zmq.utils.monitor import recv_monitor_message

from trialog._coordinator.launch.transport import EncryptedTransport
from trialog._coordinator.notifier import Notifier
from trialog_wire.codec import FROM_WORKER, TO_WORKER
from trialog_wire.messages import Fork, Hello, Keys, Progress, Suspend

PATIENCE = 50
LAST_WORDS = "This worker is cut off from its coordinator, so it ends.\n"
WORKER = """
import pickle, sys
from trialog._worker import connection
from trialog_wire.messages import Hello, Progress

request, connection._HEARTBEAT_MS, connection._CUT_OFF_MS = pickle.load(sys.stdin.buffer)
own = connection.Connection(request)
own.send(Hello())
while True:
    own.send(Progress(own.receive().number))
"""


class Coordinator:
    def __init__(self):
        self.heard = []
        self.bell = Notifier()
        self.transport = EncryptedTransport(self.route)
        self.address = self.transport.listen("tcp://127.0.0.1:*")
        self.clients = zmq.Context()

    def route(self, launch, message):
        self.heard.append((launch, message))
        self.bell.notify()

    async def receive(self):
        while True:
            with trio.CancelScope() as self.receiving:
                await self.transport.receive_forever()

    async def hear(self, count):
        while len(self.heard) < count:
            await self.bell.wait()

    def client(self, identity, keys=None):
        client = self.clients.socket(zmq.DEALER)
        client.routing_id, client.rcvtimeo = identity.encode(), PATIENCE * 1000
        if keys:
            client.curve_serverkey = keys.server
            client.curve_publickey, client.curve_secretkey = keys.public, keys.secret
        return client


def with_coordinator(scenario):
    async def main():
        coordinator = Coordinator()
        try:
            with trio.fail_after(PATIENCE):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(coordinator.receive)
                    nursery.start_soon(coordinator.transport.admit_forever)
                    await scenario(coordinator)
                    nursery.cancel_scope.cancel()
        finally:
            coordinator.clients.destroy(linger=0)
            coordinator.transport.close()

    trio.run(main)


@contextlib.contextmanager
def worker(address, keys, cut_off_ms=20_000):
    """A process that holds a `Connection`, and answers each `Suspend` with its number."""
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WORKER], start_new_session=True, **pipes) as child:
        try:
            request = Fork("a", address, "cpu", os.devnull, keys)
            child.stdin.write(pickle.dumps((request, cut_off_ms // 10, cut_off_ms)))
            child.stdin.close()
            yield child
        finally:
            child.kill()


def assert_ends_itself(child):
    assert child.wait(PATIENCE) == -signal.SIGKILL
    assert child.stderr.read().decode() == LAST_WORDS


def stale(transport):
    keys = transport.admit("a")
    transport.revoke(keys)
    return keys


def of_another_coordinator(_):
    other = EncryptedTransport(print)
    with contextlib.closing(other):
        return other.admit("a")


OUTSIDERS = {
    "no key": lambda _: None,
    "a key of its own making": lambda it: Keys(it.admit("a").server, *zmq.curve_keypair()),
    "another's public key": lambda it: attrs.evolve(it.admit("a"), secret=zmq.curve_keypair()[1]),
    "a stale key": stale,
    "the keys of an earlier coordinator": of_another_coordinator,
}


@pytest.mark.parametrize("keys_from", OUTSIDERS.values(), ids=OUTSIDERS)
def test_a_client_without_a_current_key_gets_nothing_in_or_out(keys_from):
    async def scenario(coordinator):
        transport = coordinator.transport
        with coordinator.client("a", keys_from(transport)) as outsider:
            outsider.linger = 0
            wanted = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
            with outsider.get_monitor_socket(wanted) as monitor:
                outsider.connect(coordinator.address)
                outsider.send(FROM_WORKER.encode(Progress(1)))
                assert await trio.to_thread.run_sync(monitor.poll, PATIENCE * 1000)
                assert recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED
                outsider.disable_monitor()
            transport.send("a", Suspend(1))
            with coordinator.client("a", transport.admit("a")) as insider:
                insider.connect(coordinator.address)
                insider.send(FROM_WORKER.encode(Hello()))
                await coordinator.hear(1)
            assert coordinator.heard == [("a", Hello())]
            assert not outsider.poll(0)

    with_coordinator(scenario)


def test_a_launch_cannot_speak_for_another_and_its_noise_is_reported():
    async def scenario(coordinator):
        coordinator.transport.admit("a")
        with coordinator.client("a", coordinator.transport.admit("b")) as client:
            client.connect(coordinator.address)
            for body in (b"", b"\xc1 no message", FROM_WORKER.encode(Hello())):
                client.send(body)
            await coordinator.hear(3)
        heard = [(launch, type(message).__name__) for launch, message in coordinator.heard]
        assert heard == [("b", "Undecodable"), ("b", "Undecodable"), ("b", "Hello")]

    with_coordinator(scenario)


def test_keys_do_not_show_in_the_text_of_a_request():
    keys = of_another_coordinator(None)
    assert keys.secret.decode() not in repr(Fork("a", "tcp://127.0.0.1:1", "cpu", "out", keys))


def test_a_worker_talks_both_ways_and_ends_itself_when_its_coordinator_goes():
    async def scenario(coordinator):
        keys = coordinator.transport.admit("a")
        children.append(stack.enter_context(worker(coordinator.address, keys)))
        await coordinator.hear(1)
        coordinator.transport.send("a", Suspend(7))
        await coordinator.hear(2)
        assert coordinator.heard == [("a", Hello()), ("a", Progress(7))]

    with contextlib.ExitStack() as stack:
        children = []
        with_coordinator(scenario)
        assert_ends_itself(*children)


def test_a_worker_with_a_stale_key_ends_itself():
    async def scenario(coordinator):
        with worker(coordinator.address, stale(coordinator.transport)) as child:
            await trio.to_thread.run_sync(assert_ends_itself, child)
        assert coordinator.heard == []

    with_coordinator(scenario)


def test_a_worker_that_never_reaches_its_coordinator_ends_itself():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        with worker(address, of_another_coordinator(None), cut_off_ms=100) as child:
            assert_ends_itself(child)


def test_a_worker_ends_itself_when_the_network_falls_silent():
    async def carry(source, target):
        async for data in source:
            await target.send_all(data)

    async def scenario(coordinator):
        (relay,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
        address = f"tcp://127.0.0.1:{relay.socket.getsockname()[1]}"
        port = int(coordinator.address.rpartition(":")[2])
        with worker(address, coordinator.transport.admit("a"), cut_off_ms=2000) as child:
            async with (
                relay,
                await relay.accept() as near,
                await trio.open_tcp_stream("127.0.0.1", port) as far,
            ):
                async with trio.open_nursery() as wires:
                    wires.start_soon(carry, near, far)
                    wires.start_soon(carry, far, near)
                    await coordinator.hear(1)
                    wires.cancel_scope.cancel()
                await trio.to_thread.run_sync(assert_ends_itself, child)

    with_coordinator(scenario)


def test_bursts_both_ways_with_a_receiver_cancelled_at_random_lose_and_double_nothing():
    total, chance = 10_000, random.Random(0)

    def echo(client):
        client.send(FROM_WORKER.encode(Hello()))
        for _ in range(total // 2):
            client.send(FROM_WORKER.encode(Progress(TO_WORKER.decode(client.recv()).number)))

    async def scenario(coordinator):
        transport = coordinator.transport
        client = coordinator.client("a", transport.admit("a"))
        client.connect(coordinator.address)
        with client:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.to_thread.run_sync, echo, client)
                await coordinator.hear(1)
                for number in range(total // 2):
                    transport.send("a", Suspend(number))
                    if chance.random() < 0.03:
                        coordinator.receiving.cancel()
                    if chance.random() < 0.05:
                        await trio.lowlevel.checkpoint()
                    if chance.random() < 0.03 or number % 200 == 199:
                        await coordinator.hear(number + 2)  # No timer would end this wait.
        assert coordinator.heard[1:] == [("a", Progress(each)) for each in range(total // 2)]

    with_coordinator(scenario)


def test_a_message_that_arrives_just_before_a_send_is_not_left_waiting():
    def knock(client, number):
        client.send(FROM_WORKER.encode(Progress(number)))

    async def scenario(coordinator):
        transport = coordinator.transport
        with coordinator.client("a", transport.admit("a")) as client:
            client.connect(coordinator.address)
            knock(client, 0)
            await coordinator.hear(1)
            await trio.testing.wait_all_tasks_blocked()
            knock(client, 1)
            assert select.select([transport._socket.fileno()], [], [], PATIENCE)[0]
            # Sending consumes the event of ZeroMQ's edge-triggered descriptor.
            transport.send("a", Suspend(1))
            await coordinator.hear(2)
        assert coordinator.heard[1] == ("a", Progress(1))

    with_coordinator(scenario)
