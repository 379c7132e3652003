"""Where ranks listen for each other, on machines whose host names resolve to 127.0.1.1."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import loopback_ray
from support.machines import machine
from trialog._engine.ranks.interfaces import NODE_ADDRESS, choose_interface

GLOO, NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
ELSEWHERE = "192.0.2.1"

RANK = """
import json, sys
from contextlib import nullcontext
import psutil, torch
from trialog._engine.ranks.group import ProcessGroupRanks, rendezvous_store

rank, size = map(int, sys.argv[1:3])
store = lambda: rendezvous_store(rank, size, sys.argv[3], None)
group = ProcessGroupRanks(rank, size, store, torch.device("cpu"), nullcontext)
sockets = psutil.Process().net_connections()
listening = sorted({each.laddr.ip for each in sockets if each.status == "LISTEN"})
print(json.dumps(group.allgather(listening)))
torch.distributed.destroy_process_group()
"""
CHOICE = f"""
import os
from trialog._engine.ranks.interfaces import choose_interface

choose_interface(2)
print(os.environ.get("{GLOO}"))
"""
UNDER_RAY = """
import pathlib, sys
import trialog
from support import loopback_ray
from support.disturbances import Scene
from support import run

scene = Scene(pathlib.Path.cwd())
scene.cue(0, f"print('The node is at', os.environ[{sys.argv[1]!r}])")
with loopback_ray.local(num_cpus=1), trialog.sync.open_runtime(launcher="ray") as runtime:
    run(runtime, scene.folder, scene.config())
"""


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """Stands in for `os.environ`, with no interface chosen."""
    kept = {name: value for name, value in os.environ.items() if name not in (GLOO, NCCL)}
    monkeypatch.setattr(os, "environ", kept | {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")})
    return os.environ


CHOICES = {
    "one machine": (1, {NODE_ADDRESS: ELSEWHERE}, ("lo", "lo")),
    "one machine, the user's": (1, {GLOO: "mine"}, ("mine", "lo")),
    "the node's interface": (2, {NODE_ADDRESS: "127.0.0.1"}, ("lo", "=lo")),
    "the user's for gloo": (2, {NODE_ADDRESS: "127.0.0.1", GLOO: "mine"}, ("mine", "=lo")),
    "the user's for NCCL": (2, {NODE_ADDRESS: "127.0.0.1", NCCL: "^mine"}, ("lo", "^mine")),
    "the user's, behind NAT": (2, {NODE_ADDRESS: ELSEWHERE, GLOO: "mine"}, ("mine", None)),
    "no address": (2, {}, (None, None)),
}


@pytest.mark.parametrize(("machines", "given", "chosen"), CHOICES.values(), ids=CHOICES)
def test_the_interface_that_is_chosen(environment, caplog, machines, given, chosen):
    environment |= given
    choose_interface(machines)
    assert (environment.get(GLOO), environment.get(NCCL)) == chosen
    assert not caplog.messages


def test_an_interface_in_nccls_own_file_stands(environment, tmp_path):
    (tmp_path / "nccl.conf").write_text(f"NCCL_DEBUG=WARN\n{NCCL}=ib\n")
    environment[NODE_ADDRESS] = "127.0.0.1"
    choose_interface(2)
    assert (environment[GLOO], environment.get(NCCL)) == ("lo", None)


def test_an_address_that_no_interface_has_leaves_the_defaults_with_a_warning(environment, caplog):
    environment[NODE_ADDRESS] = ELSEWHERE
    choose_interface(2)
    assert not {GLOO, NCCL} & set(environment)
    (warning,) = caplog.messages
    assert ELSEWHERE in warning
    assert f"set {GLOO}" in warning


@pytest.fixture
def pair(tmp_path):
    """Two machines joined by two networks. The first interface of each leads nowhere."""
    with machine("left", tmp_path) as left, machine("right", tmp_path) as right:
        for each in (left, right):
            each.connect("bridge0", each, "bridge1")
            each.add_address("bridge0", "10.9.0.1")
        for network, names in enumerate([("eth0", "ens5"), ("fast0", "fast0")], 1):
            left.connect(names[0], right, names[1])
            left.add_address(names[0], f"10.{network}.0.1")
            right.add_address(names[1], f"10.{network}.0.2")
        yield left, right


@pytest.fixture
def listening(environment, tmp_path):
    """A function that runs a rank at each (machine, node address) and returns where they listen."""

    def join(rank, places):
        where, address = places[rank]
        command = sys.executable, "-c", RANK, rank, len(places), tmp_path / "rendezvous"
        own = {NODE_ADDRESS: address, "CUDA_VISIBLE_DEVICES": ""}
        return json.loads(where.run(*command, env=environment | own, timeout=120))

    def gather(*places):
        with ThreadPoolExecutor(len(places)) as pool:
            first, *others = pool.map(lambda rank: join(rank, places), range(len(places)))
        assert all(each == first for each in others)
        return first

    return gather


@pytest.mark.slow
def test_ranks_on_two_machines_meet_at_their_nodes_addresses(pair, listening):
    left, right = pair
    for each in pair:
        assert each.run("hostname", "--ip-address").split() == ["127.0.1.1"]
    places = (left, "10.1.0.1"), (right, "10.1.0.2"), (right, "10.1.0.2")
    assert listening(*places) == [["10.1.0.1"], ["10.1.0.2"], ["10.1.0.2"]]


@pytest.mark.slow
def test_ranks_on_two_machines_meet_on_the_users_interface(pair, listening, environment):
    left, right = pair
    environment[GLOO] = "fast0"
    assert listening((left, "10.1.0.1"), (right, "10.1.0.2")) == [["10.2.0.1"], ["10.2.0.2"]]


@pytest.mark.slow
def test_ranks_on_one_machine_of_a_cluster_stay_on_loopback(pair, listening):
    assert listening(*[(pair[0], "10.1.0.1")] * 2) == [["127.0.0.1"]] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label", "resolves_to", "chosen"),
    [("eth0", "127.0.1.1", "eth0"), ("eth0:1", "127.0.1.1", "eth0:1"), ("eth0", "10.2.0.1", None)],
)
def test_a_node_at_an_interfaces_second_address(environment, tmp_path, label, resolves_to, chosen):
    with machine("node", tmp_path, resolves_to) as node:
        node.connect("eth0", node, "eth1")
        node.add_address("eth0", "10.1.0.1")
        node.add_address("eth0", "10.2.0.1", "label", label)
        environment[NODE_ADDRESS] = "10.2.0.1"
        assert node.run(sys.executable, "-c", CHOICE, env=environment).strip() == str(chosen)


@pytest.mark.slow
def test_a_worker_under_ray_is_told_its_nodes_address(tmp_path):
    done = loopback_ray.python("-c", UNDER_RAY, NODE_ADDRESS, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "The node is at 127.0.0.1" in (tmp_path / "trial/logs/worker.log").read_text()
