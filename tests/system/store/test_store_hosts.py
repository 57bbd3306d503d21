"""Which hosts the store serves."""

import subprocess
import sys

import pytest
from lab import GPULAUNCH, ROOT, TORCH_PYTHON, torch_release
from store_client import WAITS, plant_torch

# The time limit is only for a connection that must never be made.
ASKS = f"""
import socket, sys; sys.path.append({str(ROOT / "tests/system")!r})
from store_client import *
host, port, source, patience = sys.argv[1:]
with socket.create_connection((host, int(port)), float(patience), (source, 0)) as link:
    link.sendall(VALIDATE + encode(ADD, b"visits", 0))
    sys.exit(link.recv(8) != bytes(8))
"""
OWN = [
    ("127.0.0.1", ""),
    ("::1", ""),
    ("m0", ""),
    ("10.7.0.1", ""),
    ("fd07::1", ""),
    ("172.17.0.1", "10.7.0.1"),
]


def is_served(machine, host, port, source="", patience=170):
    command = [*machine.prefix, sys.executable, "-c", ASKS, host, port, source, patience]
    return subprocess.run(map(str, command), capture_output=True, check=False).returncode == 0


def start(lab, machine, *options):
    job = lab.spawn(*machine.prefix, GPULAUNCH, *options, lab.script(WAITS))
    return job, lab.read("rank0")


def test_ours_serves_this_host_under_all_its_addresses_and_no_other(lab, network):
    plant_torch(lab)
    home, other = network.add(decoys=True), network.add()
    job, port = start(lab, home, "--master-addr", "m0")
    assert all(is_served(home, host, port, source) for host, source in OWN)
    assert not is_served(other, "10.7.0.1", port) and not is_served(other, "fd07::1", port)
    job.says("connection from 10.7.0.2: the store of a job on one node serves only this host")


@pytest.mark.torch
def test_so_does_pytorchs(lab, network):
    if torch_release() < (2, 2) or torch_release() == (2, 5):
        pytest.skip("this release does not take our socket, or has another wire format")
    home, other = network.add(decoys=True), network.add()
    _, port = start(lab, home, "--store=torch", "--python", TORCH_PYTHON)
    assert all(is_served(home, host, port, source) for host, source in OWN)
    assert not any(is_served(other, host, port, patience=1.5) for host in ("10.7.0.1", "fd07::1"))


def test_an_address_that_leads_back_through_nat(lab, network):
    plant_torch(lab)
    home, other = network.add(hosts="10.96.0.9 service"), network.add()
    job, port = start(lab, home, "--master-addr", "service", "--master-port", 29500)
    job.says("service is not an address of this host, so the store serves other hosts too")
    assert is_served(other, "10.7.0.1", port)


def test_a_name_of_this_host_keeps_others_out(lab, network):
    plant_torch(lab)
    home, other = network.add(hosts="10.7.0.1 gpu7.example"), network.add()
    _, port = start(lab, home, "--master-addr", "gpu7.example", "--master-port", 29500)
    assert is_served(home, "gpu7.example", port) and not is_served(other, "10.7.0.1", port)
