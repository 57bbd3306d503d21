"""Our store, with clients that do not behave as PyTorch's does."""

import resource
import signal
import struct

import pytest
from lab import proc_file
from store_client import ADD, BARRIER, GET, SET, VALIDATE, WAIT, WAITS, Client, encode, plant_torch

TLS_HELLO = b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03"
OLD_CLIENT = encode(3, b"init/", 1)


@pytest.fixture(autouse=True)
def planted(lab):
    plant_torch(lab)


def start(lab, body=WAITS, **options):
    job = lab.ranks(1, body, **options)
    port = lab.read("rank0")
    own = Client(port)
    assert own.is_served()
    return job, port, own


def test_scanners_and_half_sent_requests_cost_the_job_nothing(lab):
    job, port, own = start(lab)
    own.send(SET, b"key", b"value")
    silent = [Client(port, first) for first in (b"", VALIDATE[:3], VALIDATE + b"\1\5\0")]
    for first in (b"GET / HTTP/1.1\r\n\r\n", b"SSH-2.0-x\r\n", bytes(100), OLD_CLIENT):
        assert Client(port, first).read(1) == b""
    assert Client(port, TLS_HELLO).read(8) == b"\x15\x03\x03\x00\x02\x02\x46"
    Client(port).send(WAIT, 1, b"late").socket.close()
    assert own.send(SET, b"late", b"").get(b"key") == b"value"
    silent[1].socket.sendall(VALIDATE[3:])
    assert silent[1].is_served()
    lab.tell("go")
    assert "store" not in job.ends(0).err


@pytest.mark.parametrize(
    ("first", "words"), [(OLD_CLIENT, "--store torch"), (TLS_HELLO, "TORCH_TCPSTORE_TLS_")]
)
def test_a_client_that_is_not_understood_explains_a_failure(lab, first, words):
    job, port, _ = start(lab, f"{WAITS}; sys.exit(1)")
    Client(port, TLS_HELLO if first == OLD_CLIENT else OLD_CLIENT).read(100)  # a stranger
    Client(port, first).read(100)
    lab.tell("go")
    assert words in job.ends(1).err


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (b"\x13", "does not know.*--store torch"),
        (encode(GET, 2**20 + 1), "a key is longer than 1 MiB"),
        (encode(SET, b"key", 2**30 + 1), "a value is larger than 1 GiB"),
        (encode(WAIT, 2**22 + 1), "more than 4194304 keys"),
        (encode(SET, b"key", b"x") + encode(ADD, b"key", 1), "not a number"),
    ],
    ids=["unknown", "key", "value", "count", "number"],
)
def test_a_refusal_is_at_once_and_says_why(lab, request_, words):
    job, port, own = start(lab)
    for _ in range(3):
        assert Client(port, VALIDATE + request_).read(1) == b""
    job.says(f"warning: the store closed a connection from 127.0.0.1: .*{words}")
    assert own.is_served()
    lab.tell("go")
    assert job.ends(0).err.count("the store closed") == 1


def test_a_client_that_does_not_read_holds_up_nobody(lab):
    _, port, own = start(lab, env={"ASAN_OPTIONS": "quarantine_size_mb=1:verify_asan_link_order=0"})
    value = bytes(range(256)) * 80_000  # more than PyTorch's libuv server takes
    assert own.send(SET, b"key", value).is_served()
    deaf = [Client(port, VALIDATE + encode(GET, b"key") * 100) for _ in range(50)]
    assert all(client.read(8) == struct.pack("Q", len(value)) for client in deaf)
    assert own.get(b"key") == value and own.send(SET, b"key", b"").is_served()
    (store,) = [pid for pid in lab.processes() if "helper=store" in proc_file(pid, "cmdline")]
    assert int(proc_file(store, "status").split("VmRSS:")[1].split()[0]) < 200_000
    assert deaf[0].read(len(value) + 99 * 8) == value + bytes(99 * 8)


def test_silent_connections_give_way_when_the_files_run_out(lab):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 128))

    job, port, own = start(lab, preexec_fn=few_files)
    silent = [Client(port, b"") for _ in range(300)]
    served = []
    while (client := Client(port)).is_served():
        served.append(client)
    assert len(served) > 90 and own.is_served() and silent[-1].read(1) == b""
    job.says("may open no more files; .*ulimit -Hn")


def test_a_barrier_passes_while_the_supervisor_is_paused_and_after_sigterm(lab):
    _, port, own = start(lab)
    (store,) = [pid for pid in lab.processes() if "helper=store" in proc_file(pid, "cmdline")]
    lab.kill(lab.named("gl-supervisor"), signal.SIGSTOP)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        lab.kill(store, number)
    clients = [own, *(Client(port) for _ in range(299))]
    for client in clients:
        client.send(BARRIER, b"all", 300)
    assert [client.read(1) for client in clients] == [b"\0"] * 300
