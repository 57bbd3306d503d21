"""The queue of --wait, on the stand-in NVML."""

import contextlib
import itertools
import json
import random
import re
import signal
import socket
import subprocess

import pytest
from clock import Clock
from fake_node import GIB
from jobs import jobs, records, run
from lab import SUSPENDABLE, proc_file, state, wait_until
from server import PUBLIC, Server, own_uuids

RANK = ("--no-check", "--nproc-per-node=1", "--no-python", "sh", "-c")


@pytest.fixture
def node(node):
    return own_uuids(node)


def start(lab, gpus, *args, **options):
    """A job that prints its GPUs, and ends when its standard input does."""
    line = "echo $CUDA_VISIBLE_DEVICES; cat"
    return lab.launch(f"--gpus={gpus}", *args, *RANK, line, stdin=subprocess.PIPE, **options)


def gpus_of(job):
    wait_until(lambda: job.out or not job.running)
    assert job.out, job.err
    return job.out.strip()


def running(lab, gpus, *args):
    job = start(lab, gpus, *args)
    gpus_of(job)
    return job


def queued(lab, gpus, *args, **options):
    job = start(lab, gpus, "--wait", "--verbose", *args, **options)
    job.says("queued .*: place")
    return job


def end(*ending):
    for job in ending:
        job.process.communicate()
        job.ends(0, alone=False)


def queue(lab):
    return json.loads(run(lab, 0, "ps", "--json").out)["queue"]


def reasons(lab):
    return [waiter["reason"] for waiter in queue(lab)]


def test_a_sweep_starts_in_its_order(lab, node):
    first = running(lab, "0")
    for number in range(6):
        run(lab, 0, "--gpus=0", "--wait", "--detach", *RANK, f"echo {number} >>order")
    listed = [(job["queue_place"], job["command"][-1]) for job in jobs(lab)[1:]]
    assert listed == [(number + 1, f"echo {number} >>order") for number in range(6)]
    assert "(waits for GPU 0 to be idle)" in (out := run(lab, 0, "ps").out) and "queued #6" in out
    end(first)
    run(lab, 0, "wait")
    assert (lab.path / "order").read_text().split() == list("012345")


def test_a_job_that_is_queued_says_so_in_one_line(lab, node):
    node.gpu(0, used=GIB)
    job = run(lab, 0, "--gpus=auto:4", "--wait", "--detach", "--name=lr", *RANK, "true")
    assert job.err.count("\n") <= 2 and "GPU 0" not in job.err
    assert f"queued {job.out.strip()} (lr): place 1, needs 4 GPUs\n" in job.err
    node.gpu(0, used=0)
    run(lab, 0, "wait")


def test_a_later_job_goes_first_only_on_gpus_that_no_earlier_one_could_use(lab, node):
    first = running(lab, "0")
    large = queued(lab, "0-2")
    beside = running(lab, "auto", "--wait")
    assert gpus_of(beside) == "3"
    small = queued(lab, "auto")
    assert "go first to the jobs that waited longer: 1 is ahead" in small.err
    assert reasons(lab) == ["free GPUs are kept for it", "behind earlier jobs"]
    end(first)
    assert gpus_of(large) == "0,1,2" and not small.out
    end(beside)
    assert gpus_of(small) == "3"
    end(large, small)


def test_a_launch_without_wait_is_never_blocked(lab, node):
    first = running(lab, "0")
    large = queued(lab, "auto:4")
    end(running(lab, "auto:3"), running(lab, "1"), first)
    assert gpus_of(large) == "0,1,2,3"
    end(large)


@contextlib.contextmanager
def replaced(lab, waiter):
    """Ends the only waiter, and holds its ticket. Yields its listener and that ticket."""
    job = queue(lab)[0]["job"]
    ticket = re.search(rf"@(gpulaunch/q/\w+/\w+/\w+/{job}/.*)", proc_file("net", "unix"))[1]
    waiter.signal(signal.SIGINT)
    waiter.process.communicate()
    with socket.socket(socket.AF_UNIX) as entry, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0gpulaunch/waiter/{job}")
        listener.listen()
        listener.settimeout(170)
        entry.bind(f"\0{ticket}")
        yield listener, entry


def test_a_waiter_that_does_not_answer_blocks_nobody(lab, node):
    """As in a paused container, whose processes cannot be seen."""
    first = running(lab, "0")
    with replaced(lab, queued(lab, "auto:4")):
        small = queued(lab, "auto")
        assert gpus_of(small) == "1"
    end(first, small)


def test_one_that_answers_but_never_starts_is_passed(lab, node):
    """The time counts from the last change of its ticket, as when it begins to keep GPUs."""
    clock = Clock(lab)
    first = running(lab, "0")
    with replaced(lab, queued(lab, "0")) as (listener, entry), contextlib.ExitStack() as stack:
        stem = entry.getsockname().removesuffix(b"/0/0/0")
        end(first)
        later = start(lab, "0", "--wait")
        with listener.accept()[0] as call, contextlib.suppress(ConnectionError):
            # It hangs up when it starts. Each skip makes the next ping due.
            for step in range(6000):
                # The two tickets overlap, since one reading of the names could miss both.
                if step < 1500 and step % 100 == 0:
                    old, entry = entry, stack.enter_context(socket.socket(socket.AF_UNIX))
                    entry.bind(stem + b"/%x/0/0" % (step + 1))
                if step % 100 == 50:
                    old.close()
                if not call.recv(4096):
                    break
                clock.skip(1.5)
                call.send(b"a")
            else:
                pytest.fail("it was never passed")
        assert step > 1500
        assert gpus_of(later) == "0"
    end(later)


def test_a_killed_waiter_blocks_nobody(lab, node):
    first = running(lab, "0")
    large, small = queued(lab, "auto:4"), queued(lab, "auto")
    large.signal(signal.SIGKILL)
    assert gpus_of(small) == "1"
    end(first, small)
    large.process.communicate()


def test_a_suspended_waiter_blocks_nobody_and_keeps_its_place(lab, node):
    first = running(lab, "0")
    large = queued(lab, "auto:4", **SUSPENDABLE)
    small = queued(lab, "auto:3")
    last = queued(lab, "auto:2")
    large.signal(signal.SIGTSTP)
    assert gpus_of(small) == "1,2,3"
    assert reasons(lab) == ["suspended", None]
    wait_until(lambda: state(large.pid) == "T")
    large.signal(signal.SIGCONT)
    wait_until(lambda: "suspended" not in reasons(lab))
    end(small, first)
    assert gpus_of(large) == "0,1,2,3" and not last.out
    end(large, last)


def test_frozen_waiters_block_nobody(lab, node):
    clock = Clock(lab)
    first = running(lab, "0")
    before = set(lab.processes())
    frozen = [queued(lab, "auto:4") for _ in range(2)]
    pids = [
        pid
        for pid, name in lab.processes().items()
        if pid not in before and name == "gl-supervisor"
    ]
    small = queued(lab, "auto")
    for pid in pids:
        lab.kill(pid, signal.SIGSTOP)
    clock.hurry(15, lambda: small.out)
    assert gpus_of(small) == "1"
    for pid in pids:
        lab.kill(pid, signal.SIGCONT)
    end(first, small, *frozen)


def test_idle_gpus_are_kept_for_ten_minutes_and_again_when_the_long_job_ends(lab, node):
    clock = Clock(lab)
    node.gpu(0, used=GIB)
    large, other, small = queued(lab, "auto:4"), queued(lab, "auto:4"), queued(lab, "auto")
    clock.skip(300)
    assert reasons(lab)[2] == "behind earlier jobs"
    clock.skip(301)
    assert gpus_of(small) == "1"
    assert reasons(lab) == ["behind a long job, so others may pass"] * 2
    node.gpu(0, used=0)
    late = queued(lab, "auto")
    end(small)
    assert gpus_of(large) == "0,1,2,3"
    end(large, other, late)


def test_a_waiter_that_its_limit_holds_blocks_nobody(lab, node):
    server = Server(lab, node)  # or the jobs of other tests would count
    first = running(server, "0,1")
    held = queued(server, "auto", "--max-gpus=2")
    assert "your jobs have 2, and --max-gpus is 2" in held.err
    assert reasons(server) == ["held by --max-gpus 2"]
    end(running(server, "auto:2", "--wait"))
    assert not held.out
    end(first, held)


def test_a_limit_that_cannot_work_is_refused(lab, node):
    assert "add --wait" in run(lab, 2, "--gpus=auto", "--max-gpus=2", *RANK, "true").err
    said = run(lab, 2, "--gpus=0-2", "--wait", "--max-gpus=2", *RANK, "true").err
    assert "could never start with --max-gpus 2" in said
    assert "'0'" in run(lab, 2, "--wait", "--max-gpus=0", *RANK, "true").err
    run(lab, 0, "--gpus=0-2", *RANK, "true", env={"GPULAUNCH_MAX_GPUS": 2})


@pytest.mark.parametrize(
    "script", ["train.py", "-m tools.train", "-m tools", "--no-python python3 -u train.py"]
)
def test_a_script_is_compiled_and_not_run_before_it_is_queued(lab, node, script):
    node.gpu(0, used=GIB)
    lab.write("tools/__init__.py", "open('ran', 'w')")
    for name in ("train.py", "tools/train.py", "tools/__main__.py"):
        lab.write(name, "open('ran', 'w')\nif True print(1)\n")
    job = lab.launch("--gpus=0", "--wait", "--detach", *script.split()).ends(1)
    assert "line 2" in job.err and "SyntaxError" in job.err and "not queued" in job.err
    assert not job.out and not lab.has("ran") and not list(lab.path.rglob("*.pyc"))


def test_what_python_runs_but_cannot_compile_is_queued(lab, node):
    lab.write("app/__main__.py", "print('ran')")
    lab.spawn("python3", "-m", "zipapp", "app").ends(0)
    (lab.path / "old.py").write_bytes(b"# coding: gbk\r\nprint('ran') # \xd6\xd0\r\n")
    for script in ("app", "app.pyz", "old.py"):
        assert lab.launch("--gpus=0", "--wait", "--no-check", script).ends(0).out == "ran\n"
    piped = lab.launch("--gpus=0", "--wait", "--no-check", "/dev/stdin", stdin=subprocess.PIPE)
    piped.process.communicate(b"print('ran')")
    assert piped.ends(0).out == "ran\n"


@pytest.mark.parametrize("launch", [["a.py"], ["-m", "a"], ["exec", "python3", "a.py"]])
def test_the_log_says_that_the_script_was_edited(lab, node, launch):
    node.gpu(0, used=GIB)
    options = ("--gpus=0", "--wait", "--detach", "--no-check")
    words = [launch[0], *options, *launch[1:]] if "exec" in launch else [*options, *launch]
    lab.write("a.py", "print('old')")
    edited = run(lab, 0, *words).out.strip()
    lab.write("a.py", "print('new')")
    same = run(lab, 0, *words).out.strip()
    lab.write("a.py", "print('new')")
    node.gpu(0, used=0)
    run(lab, 0, "wait")
    logs = [(records(lab) / f"{job}.log").read_text() for job in (edited, same)]
    assert "a.py' was edited while the job waited" in logs[0] and "\nnew\n" in logs[0]
    assert "edited" not in logs[1].replace(str(lab.path), "")


def test_a_gpu_that_fails_the_check_does_not_use_up_the_queue(lab, node):
    for gpu in range(4):
        node.gpu(gpu, used=GIB)
    sweep = [lab.launch("--gpus=auto", "--wait", "--no-python", "true") for _ in range(2)]
    for job in sweep:
        job.says("queued .*: place")
    node.fault("cudaMalloc", 214, on=0)
    node.gpu(0, used=0)
    for job in sweep:
        job.says("waiting for other GPUs(.|\n)*queued .*: place")
    node.gpu(1, used=0)
    assert [job.wait() for job in sweep] == [0, 0]
    for gpu in range(4):
        node.gpu(gpu, used=0)
    assert (
        "check failed: GPU 0" in run(lab, 125, "--gpus=auto:4", "--wait", "--no-python", "true").err
    )


def test_a_job_without_gpus_keeps_only_the_reservations_that_it_uses(lab, node):
    clock = Clock(lab)
    body = "import ctypes\nctypes.CDLL('libfakenode.so.1').node_hold(2, ctypes.c_longlong(1 << 30))"
    job = lab.launch("exec", "--no-check", "python3", lab.script(f"{body}; note('up'); forever()"))
    lab.read("up")

    def reserved():
        gpus = json.loads(run(lab, 0, "ps", "--json").out)["gpus"]
        return [gpu["index"] for gpu in gpus if gpu["reservations"]]

    assert reserved() == [0, 1, 2, 3]
    readings = node.count("event-waits")
    wait_until(lambda: node.count("event-waits") > readings + 6)
    clock.skip(121)
    wait_until(lambda: len(reserved()) < 4)
    assert reserved() == [2] and job.running


class TwoUsers:
    """Two users' jobs, each of which logs when it has which GPUs."""

    def __init__(self, lab, node):
        self.server = Server(lab, node)
        self.server.shell(f"touch {PUBLIC}/log && chmod 666 {PUBLIC}/log")

    def command(self, name, count, *args):
        note = f"{name} $CUDA_VISIBLE_DEVICES >>{PUBLIC}/log"
        line = f"echo + {note}; sleep 0.1; echo - {note}"
        return ("exec", "--no-check", f"--gpus=auto:{count}", "--wait", *args, "sh", "-c", line)

    def events(self):
        """For each start: its name, and the GPUs that each job has by then."""
        held = {}
        for line in self.server.shell(f"cat {PUBLIC}/log").splitlines():
            sign, name, gpus = line.split()
            if sign == "-":
                del held[name]
                continue
            held[name] = gpus.split(",")
            taken = list(itertools.chain(*held.values()))
            assert len(taken) == len(set(taken)), f"booked twice: {held}"
            yield name, dict(held)


def test_a_sweep_that_starts_in_one_instant_keeps_to_its_share(lab, node):
    both = TwoUsers(lab, node)
    gate = ("sh", "-c", 'echo ready; read go; exec "$@"', "sh", f"{PUBLIC}/gpulaunch")
    sweep = [
        both.server.spawn(*gate, *both.command(n, 1, "--max-gpus=2"), stdin=subprocess.PIPE)
        for n in range(8)
    ]
    wait_until(lambda: all(job.out for job in sweep))
    for job in sweep:
        job.process.stdin.close()
    assert [job.wait() for job in sweep] == [0] * 8
    assert max(len(held) for _, held in both.events()) <= 2


def test_thirty_jobs_of_two_users(lab, node):
    both = TwoUsers(lab, node)
    node.gpu(0, used=GIB)
    dice = random.Random(18)
    counts = [4] + [dice.choice([1, 1, 1, 2, 4]) for _ in range(29)]
    users = [{"other_user": dice.random() < 0.5} for _ in counts]
    ids = [
        both.server.run(0, *both.command(n, count, "--detach"), **users[n]).out.strip()
        for n, count in enumerate(counts)
    ]
    assert [waiter["job"] for waiter in both.server.ps()["queue"]] == ids
    table = both.server.run(0, "ps").out
    assert table.count("queued #") == 30 and "(nobody)" in table
    node.gpu(0, used=0)
    for other_user in (False, True):
        both.server.run(0, "wait", other_user=other_user)
    order = [int(name) for name, _ in both.events()]
    assert sorted(order) == list(range(30))
    # Small jobs that get GPUs in the same moment may log in any order; none passes a large one.
    assert all(order.index(n) == n for n, count in enumerate(counts) if count == 4)


def test_every_file_in_the_arguments_is_compared(lab, node):
    node.gpu(0, used=GIB)
    edited = ["a b.yaml", "c.yaml", "d.yaml", "args.txt", "e.yaml", "weights.pt"]
    for name in [*edited, "same.yaml", "gone.yaml"]:
        lab.write(name, "\0 1" if name == "weights.pt" else "lr: 1")
    words = ["--config", "a b.yaml", "--base=c.yaml", "model=d.yaml", "@args.txt"]
    words += ["eval --config e.yaml", "weights.pt", "same.yaml", "gone.yaml", "/dev/stderr", "."]
    job = lab.launch("--gpus=0", "--wait", "--no-check", lab.script("pass"), *words)
    job.says("queued .*: place")
    for name in edited:
        lab.write(name, "\0 22" if name == "weights.pt" else "lr: 2")
    lab.write("same.yaml", "lr: 1")
    (lab.path / "gone.yaml").unlink()
    node.gpu(0, used=0)
    assert re.findall("'(.*)' was edited", job.ends(0).err) == edited
    assert "'gone.yaml' was removed" in job.err
