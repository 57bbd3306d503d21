"""The ranks import while the check runs, and do nothing else until it has passed."""

import os
import re
import signal

import pytest
from checkup import FAKE_CLOCK
from clock import Clock
from cuda_torch import PRELOAD, WITH_NCCL
from fake_node import ACROSS, FakeNode
from lab import FAKE_LIBRARIES, FAKES, ROOT, proc_file, wait_until
from nodes import Nodes, all_end

# Every import of `first` leaves a line.
FIRST = """
    import os
    with open("imports", "a") as file:
        file.write(os.environ["RANK"] + "\\n")
"""
SCRIPT = """
    '''A docstring.'''
    import os, sys
    from stage import RANK, note
    os.environ["EARLY"] = "1"
    try:
        import first
        import absent
    except ImportError:
        absent = None
    note(f"ran{RANK}", {"traced": bool(sys.gettrace()), "import": repr(__import__), **os.environ})
"""
TAKES_A_GPU = """
    import ctypes
    ctypes.CDLL("libfakenode.so.1").node_hold(0, ctypes.c_longlong({} << 30))
"""


@pytest.fixture
def slow(lab, node):
    """The probe waits until the test says "go"."""
    node.fault("ncclCommInitRank", {"until": str(lab.path / "go")})
    return node


def launch(lab, *args, first="", script=SCRIPT, target=("train.py",), **options):
    lab.write("first.py", FIRST + first)
    lab.write("train.py", script)
    return lab.launch("--report=report.json", "--gpus=0,1", *args, *target, **options)


def imports(lab):
    return len((lab.path / "imports").read_text().split()) if lab.has("imports") else 0


def await_held(lab, ranks=2):
    """Held ranks, and nothing else, are connected to the address in their GPULAUNCH_HOOK_HOLD."""

    def count():
        environments = "".join(proc_file(pid, "environ") for pid in lab.processes())
        addresses = set(re.findall(r"GPULAUNCH_HOOK_HOLD=([^\0]+)", environments))
        sockets = proc_file("self", "net/unix")
        return sum(sockets.count(address) - 1 for address in addresses)

    wait_until(lambda: imports(lab) >= ranks and count() == ranks, "held ranks")
    assert list(lab.path.glob("ran?")) == []


def passes_after_its_imports(lab, job):
    await_held(lab)
    assert "starting" not in job.err
    lab.tell("go")
    assert re.search(
        r"the check took .* s, of which the job waited .* s\n.*starting", job.ends(0).err
    )
    ran = lab.read("ran1")
    assert (ran["traced"], ran["import"]) == (False, "<built-in function __import__>")
    assert imports(lab) == 2 and lab.report["attempts"] == 1


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_the_ranks_import_during_the_check(lab, slow, target):
    passes_after_its_imports(lab, launch(lab, target=target))


@pytest.mark.needs("new-python", "torch-1.13")
@pytest.mark.parametrize("folder", ["new-python", "torch-1.13"])
def test_on_the_newest_python_and_the_oldest(lab, slow, folder):
    python = ROOT / "build/deps" / folder / "bin/python"
    passes_after_its_imports(lab, launch(lab, "--python", python, *FAKE_LIBRARIES))


def test_where_the_leading_block_ends(lab):
    leading = [
        "from . import (a,\n b)",
        "if sys.version_info >= (3, 9) and not TYPE_CHECKING:\n import a\nelse:\n pass",
        "try:\n import a\nexcept (ImportError, OSError) as e:\n A: bool = False\nfinally:\n pass",
        "os.environ['A'] = f'{os.getenv(\"B\")}:1'; os.environ.setdefault('C', '1')",
        "sys.path.insert(0, os.path.dirname(os.path.abspath(__file__))); sys.path += ['.']",
        "ROOT = Path(__file__).resolve().parents[1]\nsys.path.append(str(ROOT / 'src'))",
        "warnings.filterwarnings('ignore', '\\d', category=UserWarning)",
    ]
    others = [
        "print()",
        "import a; a.train()",
        "@decorator\ndef function(): pass",
        "class A: pass",
        "if launch():\n import a",
        "try:\n import a\nexcept ImportError:\n os.system('pip install a')",
        "os.environ['A'] = choose()",
        "os.path.os.remove('checkpoint')",
        "Path('checkpoint').resolve().unlink()",
        "torch.backends.cudnn.benchmark = True",
        "store['key'] = 1",
        "first, second = loader",
        "batches = [batch for batch in loader]",
        "del a",
    ]
    lab.write(
        "ask.py",
        f"""
        import sys
        sys.modules["gpulaunch_process"] = sys
        sys.path.append("{ROOT}/health/ranks/python")
        from gpulaunch_hold import end_of_leading_block
        for code in {leading + others!r}:
            print(end_of_leading_block(f"import os\\n{{code}}\\nwork()".encode()))
        """,
    )
    job = lab.spawn(lab.python, "ask.py").ends(0)
    expected = [code.count("\n") + 3 for code in leading] + [2] * len(others)
    assert (list(map(int, job.out.split())), job.err) == (expected, "")


@pytest.mark.parametrize(
    "first",
    [
        "import sys; sys.settrace(lambda *_: None)",
        "import sys; kept = []; sys.setprofile(lambda frame, *_: kept.append(frame))",
        "import io, pdb; pdb.Pdb(stdin=io.StringIO('c'), stdout=io.StringIO()).set_trace(); pass",
        "import builtins; real = __import__; builtins.__import__ = lambda *a: real(*a)",
        "import sys; os.getenv('AGAIN') or os.execve(sys.executable, sys.orig_argv, "
        "os.environ | {'AGAIN': '1'})",
    ],
)
def test_an_import_does_not_undo_the_hold(lab, slow, first):
    job = launch(lab, first=f"    {first}\n", script="import first\nopen('ran0', 'w')")
    await_held(lab)
    lab.tell("go")
    job.ends(0)
    assert lab.has("ran0")


def test_a_script_keeps_its_own_import_function(lab, node):
    script = """
        import builtins, sys
        real = builtins.__import__
        builtins.__import__ = own = lambda *arguments: real(*arguments)
        import json
        assert builtins.__import__ is own and not sys.gettrace()
    """
    launch(lab, script=script).ends(0)


@pytest.mark.parametrize("rest", ["", "stage.forever()"])
def test_a_failed_check_lets_the_imports_clean_up(lab, slow, rest):
    slow.fault("sum", 1)
    first = f"""
    import atexit, stage
    atexit.register(stage.note, f"clean{{stage.RANK}}")
    stage.note(f"rank{{stage.RANK}}")
    {rest}
    """
    job = launch(lab, first=first)
    lab.rank_pids(2)
    if not rest:
        await_held(lab)
    lab.tell("go")
    assert "Traceback" not in job.ends(125).err and lab.has("clean0") and lab.has("clean1")


def test_a_failed_check_ends_the_ranks(lab, slow):
    slow.fault("sum", 1)
    job = launch(lab, script="import first\ntry: open('ran0', 'w')\nexcept: open('ran1', 'w')")
    await_held(lab)
    lab.tell("go")
    assert "wrong sum" in job.ends(125).err and "Traceback" not in job.err
    assert list(lab.path.glob("ran?")) == []
    report = lab.report
    assert (report["cause"]["kind"], report["attempts"], report["ranks"]) == ("check", 0, [])


@pytest.mark.parametrize("first", ["", "    import stage; stage.forever()\n"])
def test_ctrl_c_while_the_ranks_wait_or_import(lab, slow, first):
    job = launch(lab, first=first)
    wait_until(lambda: imports(lab) == 2)
    job.signal(signal.SIGINT)
    assert job.ends(130).err.endswith("stopped by SIGINT\n") and not lab.has("ran0")


@pytest.mark.parametrize(
    ("is_faulty", "code", "kind"), [(False, 1, "exception"), (True, 125, "check")]
)
def test_an_import_that_raises(lab, slow, is_faulty, code, kind):
    if is_faulty:
        slow.fault("sum", 1)
    job = launch(lab, first="    raise ValueError('too old')\n")
    job.says(r"has failed in its imports: ValueError: too old\n.*waiting for the check")
    assert "gpulaunch-hook" not in job.err
    lab.tell("go")
    job.ends(code)
    assert lab.report["cause"]["kind"] == kind


@pytest.mark.parametrize("why", ["--no-hook", "wrapper", "exclusive"])
def test_the_check_comes_first_where_a_rank_cannot_be_held(lab, slow, why):
    options = [why] if why == "--no-hook" else []
    if why == "wrapper":
        wrapper = lab.write("python", f'#!/bin/sh\nexec {lab.python} -E "$@"\n', executable=True)
        options = ["--python", wrapper]
    if why == "exclusive":
        slow.gpu(1, compute_mode=3)
    job = launch(lab, *options, script="import first")
    wait_until(lambda: slow.fault_played)
    assert not any("\0RANK=" in proc_file(pid, "environ") for pid in lab.processes())
    lab.tell("go")
    took, waited = re.search(
        r"took (.*) s, of which the job waited (.*) s", job.ends(0).err
    ).groups()
    assert took == waited
    assert imports(lab) == 2


def test_the_check_comes_first_for_a_script_in_a_fifo(lab, slow):
    """Ranks that had to start again would find it empty."""
    os.mkfifo(lab.path / "piped.py")
    job = lab.launch("--gpus=0", "piped.py")
    wait_until(lambda: slow.fault_played)
    assert not any("\0RANK=" in proc_file(pid, "environ") for pid in lab.processes())
    job.signal(signal.SIGTERM)
    job.ends(143)


def test_sigusr1_does_not_reach_a_held_rank_that_has_no_handler_yet(lab, slow):
    job = launch(lab)
    await_held(lab)
    job.signal(signal.SIGUSR1)
    job.says("SIGUSR1 was not passed on")
    lab.tell("go")
    job.ends(0)


def test_a_held_rank_is_no_hang(lab, slow):
    clock = Clock(lab)
    touches = "    os.utime(os.environ['GPULAUNCH_HEARTBEAT_FILE'])\n"
    job = launch(
        lab, "--hang-timeout=20", "--heartbeat-timeout=20", "--check-timeout=1h", first=touches
    )
    await_held(lab)
    clock.hurry(25)
    lab.tell("go")
    assert "warning" not in job.ends(0).err


def test_detach_returns_only_when_the_check_has_passed(lab, slow):
    slow.fault("sum", 1)
    job = launch(lab, "--detach")
    await_held(lab)
    assert job.running
    lab.tell("go")
    assert "wrong sum" in job.ends(125, alone=False).err


def test_the_ranks_are_held_at_a_restart_too(lab, slow):
    lab.tell("go")
    fails_once = "import first, os, stage\nstage.note(f'ran{stage.RANK}')\n"
    fails_once += (
        "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': stage.wait_for('fail'); exit(3)"
    )
    job = launch(lab, "--max-restarts=1", script=fails_once)
    lab.read("ran0"), lab.read("ran1")
    for name in ("go", "ran0", "ran1", "imports"):
        (lab.path / name).unlink()
    lab.tell("fail")
    await_held(lab)
    lab.tell("go")
    job.ends(0)
    assert lab.has("ran0") and lab.report["attempts"] == 2


def test_the_ranks_start_again_with_a_fix(lab, slow):
    slow.fault("sum", 1, unless="NCCL_P2P_DISABLE=1")
    job = launch(lab, "--apply-fix", "--tee=3", "--log-dir=logs", first="    print('imported')\n")
    await_held(lab)
    lab.tell("go")
    job.ends(0)
    ran = lab.read("ran0")
    assert (ran["NCCL_P2P_DISABLE"], ran["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0")
    assert lab.report["attempts"] == 1
    assert (lab.path / "logs/latest/attempt_0/0/stdout.log").read_text() == "imported\n" * 2


def test_an_import_may_take_a_gpu(lab, slow):
    job = launch(lab, "--strict", first=TAKES_A_GPU.format(4))
    passes_after_its_imports(lab, job)


def test_the_job_is_not_refused_for_the_memory_that_its_import_took(lab, slow):
    job = launch(lab, "--strict", first=TAKES_A_GPU.format(8))
    await_held(lab)
    lab.tell("go")
    assert "verified on GPUs 0,1" in job.ends(0).err and imports(lab) == 4


def test_a_slow_result_is_measured_again_when_the_imports_are_done(lab, node):
    node.set(busbw=10)
    first = "    import stage; stage.wait_for('imported')\n"
    job = launch(lab, "--min-busbw=50", "--verbose", first=first, env=FAKE_CLOCK)
    job.says("the probe's stages took")
    node.set(busbw=100)
    lab.tell("imported")
    job.ends(0)
    assert lab.report["allreduce"]["busbw_gbps"] == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize(
    ("size", "backend", "options", "starts"),
    [
        (2, "static", [], 1),
        ("2:3", "c10d", ["--rdzv-conf=last_call_timeout=0"], 1),
        (2, "static", ["--min-busbw=0.000001"], 2),
    ],
)
def test_on_several_nodes_nccl_starts_once(lab, size, backend, options, starts):
    sites = [FakeNode(lab.path / f"site{number}", FAKES, count=2) for number in range(2)]
    clock = Clock(lab)
    clock.stop()  # an elastic node waits only for some seconds to learn that it is in time
    for site in sites:
        site.env |= {"FAKE_GPU_FABRIC": lab.path}
        site.fault("ncclCommInitRank", {"until": str(lab.path / "go")}, gpus=ACROSS)
    lab.write("first.py", FIRST)
    body = "import first; pass\nnote(f'ran{RANK}')"
    nodes = Nodes(lab, size, body, "--gpus=all", *FAKE_LIBRARIES, *options, backend=backend)
    jobs = [nodes.host(env=sites[0].env), nodes.start(1, env=sites[1].env)]
    await_held(lab, 4)
    clock.resume()
    lab.tell("go")
    all_end(jobs, 0)
    assert [len(site.contexts) for site in sites] == [2 * starts] * 2 and imports(lab) == 4


def test_no_second_measurement_on_a_gpu_that_someone_has_taken(lab):
    sites = [FakeNode(lab.path / f"site{number}", FAKES, count=1) for number in range(2)]
    for site in sites:
        site.env |= FAKE_CLOCK | {"FAKE_GPU_FABRIC": lab.path}
        site.set(busbw=10)
    lab.write("first.py", "import stage; stage.wait_for('imported')")
    options = ["--gpus=all", "--min-busbw=50", "--verbose", *FAKE_LIBRARIES]
    nodes = Nodes(lab, 2, "import first\nprint()", *options)
    jobs = [nodes.start(number, env=site.env) for number, site in enumerate(sites)]
    wait_until(lambda: jobs[0].err.count("the probe's stages took") == 2)
    sites[0].gpu(0, processes=[{"pid": 1, "bytes": 1 << 30}])
    lab.tell("imported")
    all_end(jobs, 125)
    assert len(sites[0].contexts) == 2


@pytest.mark.torch(*WITH_NCCL)
@pytest.mark.parametrize("call", ["cuda.set_device(0)", "distributed.init_process_group('gloo')"])
def test_an_import_waits_at_cuda_and_at_a_process_group(lab, slow, call):
    """A failed check lets it release its lock, as torch's loader of extensions must."""
    first = f"""
    import stage; stage.load_torch(); import torch, torch.distributed
    assert torch.cuda.is_available()
    try:
        stage.note("before")
        torch.{call}
        stage.note("ran0")
    finally:
        stage.note("unlocked")
    """
    options = ["--python", lab.torch, "--nproc-per-node=1", "--min-busbw=100000", *FAKE_LIBRARIES]
    job = launch(lab, *options, first=first, env=PRELOAD)
    lab.read("before")
    await_held(lab, 1)
    assert lab.read("before") not in {pid for _, pid in slow.contexts}
    lab.tell("go")
    job.ends(125)
    assert lab.has("unlocked") and not lab.has("ran0")
