"""torchrun's options work, and do not merely parse."""

import json
import os
import shlex
import signal

import pytest
from lab import GPULAUNCH


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--nproc_per_nod3 2", "did you mean --nproc-per-node?"),
        ("--nnodes=", "--nnodes '': give a number of nodes"),
        ("--nnodes 2:1", "MIN <= MAX"),
        ("--nnodes 2 --standalone", "--standalone means one node"),
        ("--nnodes 16385", "at most 16384 nodes"),
        ("--nnodes 2 --node-rank 2", "the nodes are 0 to 1"),
        ("--nnodes 2 --master-port 0", "port 0 is not allowed"),
        ("--nnodes 2 --rdzv-conf join_timeout=soon", "join_timeout takes a number"),
        ("--nnodes 2 --rdzv-conf is_host=maybe", "is_host takes 1 or 0"),
        ("--nnodes 2 --rdzv-conf store_type=file", "TCP only"),
        ("--nnodes 2 --secret-file absent", "No such file"),
        ("--nnodes 2 --secret-file /dev/null", "1 to 4096 bytes"),
        ("--nnodes 2 --secret-file /dev/zero", "1 to 4096 bytes"),
        ("--node-rank 1", "only node 0"),
        ("--max-restarts -1", "--max-restarts '-1'"),
        ("--rdzv-backend etcd", "use c10d"),
        ("--rdzv-endpoint host:port", "HOST:PORT"),
        ("--rdzv-conf a", "KEY=VALUE"),
        ("--logs-specs mine", "use --log-dir"),
        ("--event-log-handler console", "use --report"),
        ("--tee 4", "0:1,10:3"),
        ("--log-dir train.py/logs", "Not a directory"),
        ("--numa-binding near", "node, socket, exclusive or core-complex"),
        ("--stdin-rank 1", "the local ranks are 0 to 0"),
        ("--pass-local-rank=both", "dash or underscore"),
    ],
)
def test_a_bad_value(lab, line, words):
    job = lab.launch(*shlex.split(line), lab.script("note('ran')")).ends(2)
    assert words in job.err and len(job.err.splitlines()) <= 3 and not lab.has("ran")


def test_values_that_people_really_pass(lab):
    job = lab.launch(
        "--nproc",
        2,
        "--master_addr=",
        "--master_port=",
        "--no_python",
        "printenv",
        "WORLD_SIZE",
        env={"PET_STANDALONE": ""},
    )
    assert job.ends(0).out == "2\n2\n"


def test_run_path_wins(lab):
    assert (
        lab.launch("--run-path", "--no-python", lab.script("print(__name__, sys.argv)"), "a")
        .ends(0)
        .out
        == "__main__ ['train.py', 'a']\n"
    )


def test_virtual_local_rank_with_gpus(lab, node):
    body = "note(f'rank{RANK}', [os.environ['LOCAL_RANK'], os.environ['CUDA_VISIBLE_DEVICES']])"
    lab.ranks(2, body, "--gpus", "3,1", "--virtual-local-rank").ends(0)
    assert lab.rank_pids(2) == [["0", "3"], ["0", "1"]]
    assert (
        "needs a GPU for each"
        in lab.ranks(3, body, "--gpus", "3,1", "--virtual-local-rank").ends(2).err
    )


def test_numa_binding(lab, node, unshare):
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        pytest.skip("binding apart needs two CPUs")
    for number, bus in enumerate(("1b", "1a")):
        lab.write(f"sys/bus/pci/devices/0000:{bus}:00.0/numa_node", f"{number}\n")
        lab.write(f"sys/devices/system/node/node{number}/cpulist", f"{cpus[number]}\n")
    script = lab.script("note(f'rank{RANK}', list(os.sched_getaffinity(0)))")
    line = 'mount --bind sys /sys && exec "$@"'
    lab.spawn(
        *unshare,
        "sh",
        "-c",
        line,
        "sh",
        GPULAUNCH,
        "--gpus",
        "0,1",
        "--numa-binding",
        "node",
        script,
    ).ends(0)
    assert lab.rank_pids(2) == [[cpus[1]], [cpus[0]]]


def test_numa_binding_without_a_gpu_warns(lab):
    assert lab.ranks(2, "pass", "--numa-binding", "node").ends(0).err.count("runs unbound") == 1


def test_signals_to_handle(lab):
    job = lab.ranks(1, "idle()", "--signals-to-handle", "SIGTERM,SIGUSR2,SIGNOTHING")
    lab.rank_pids(1)
    job.signal(signal.SIGHUP)
    job.signal(signal.SIGUSR2)
    assert "'SIGNOTHING' cannot be used as a stop signal" in job.ends(128 + signal.SIGUSR2).err
    assert lab.report["cause"]["kind"] == "interrupted"


@pytest.mark.torch
def test_the_error_file_of_record(lab):
    body = """
        from torch.distributed.elastic.multiprocessing.errors import record
        @record
        def main():
            raise ValueError("boom")
        main()
    """
    job = lab.torch_ranks(
        1, body, "--no-hook", "--log-dir", "logs", env={"TORCHELASTIC_ERROR_FILE": "up.json"}
    ).ends(1)
    assert "it raised ValueError: boom" in job.err
    assert (
        lab.read("logs/latest/attempt_0/0/error.json")["message"]["message"] == "ValueError: boom"
    )
    assert (
        lab.read("up.json")["message"]["message"],
        lab.read("up.json")["message"]["errorCode"],
    ) == ("ValueError: boom", 1)


def test_a_truncated_error_file(lab):
    body = "open(os.environ['TORCHELASTIC_ERROR_FILE'], 'w').write('{\"message\": {'); sys.exit(4)"
    assert (
        "exited with code 4"
        in lab.ranks(1, body, env={"TORCHELASTIC_ERROR_FILE": "up.json"}).ends(4).err
    )
    assert lab.read("up.json")["message"]["errorCode"] == 4


@pytest.mark.torch
def test_the_file_timer(lab):
    body = """
        from torch.distributed.elastic import timer
        client = timer.FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"])
        with timer.expires(after=1, scope="kept", client=client):
            pass
        with timer.expires(after=1.5, scope="missed", client=client):
            forever()
    """
    job = lab.torch_ranks(1, body, env={"TORCHELASTIC_ENABLE_FILE_TIMER": 1}).ends(124)
    assert "the file timer 'missed'" in job.err and lab.report["cause"]["rank"] == 0


def test_a_file_timer_never_signals_a_stranger(lab):
    stranger = lab.spawn("sleep", "1000")
    requests = (
        json.dumps({"pid": stranger.pid, "scope_id": "a", "expiration_time": 1, "signal": 9}) + "\n"
    )
    body = f"""
        with open(os.environ["TORCHELASTIC_TIMER_FILE"], "w") as timers:
            timers.write({requests!r} + json.dumps({{"pid": os.getpid(), "scope_id": "b", "expiration_time": 2, "signal": 9}}) + "\\n")
        forever()
    """
    lab.ranks(1, body, env={"TORCHELASTIC_ENABLE_FILE_TIMER": 1}).ends(124, alone=False)
    assert stranger.running


def legacy_script(lab, argument):
    return lab.script(
        f"import argparse\nparser = argparse.ArgumentParser()\n{argument}\nargs = parser.parse_args()\nprint(args.local_rank + 0)"
    )


def test_a_script_that_wants_a_local_rank_argument(lab):
    script = legacy_script(lab, "parser.add_argument('--local_rank', type=int, required=True)")
    assert "next: add --pass-local-rank=underscore" in lab.launch(script).ends(2).err
    assert lab.launch("--pass-local-rank=underscore", script).ends(0).out == "0\n"
    script = legacy_script(lab, "parser.add_argument('--local_rank', type=int)")
    assert "add --pass-local-rank" in lab.launch(script).ends(1).err
    assert (
        "next: use --pass-local-rank=underscore"
        in lab.launch("--pass-local-rank", script).ends(2).err
    )


def test_under_the_name_torchrun(lab):
    (lab.path / "links").mkdir()
    (lab.path / "links/torchrun").symlink_to(GPULAUNCH)
    lab.script("print(os.environ['WORLD_SIZE'])", "run")
    job = lab.spawn("sh", "-c", "torchrun run", env={"PATH": f"{lab.path}/links:{lab.env['PATH']}"})
    assert job.ends(0).out == "1\n"


@pytest.mark.torch
def test_every_option_of_the_newest_torchrun_is_ours_too(lab):
    body = "from torch.distributed.launch import parse_args; parse_args(['-h'])"
    theirs = {
        word.strip(",")
        for word in lab.spawn(lab.torch, "-c", body)
        .ends(0)
        .out.split("options:")[1]
        .replace("\n  -", "\n@-")
        .split("@")
        for word in word.split()[:1]
    }
    ours = lab.launch("--help-all").ends(0).out
    assert len(theirs) > 25 and not [option for option in theirs if f" {option}" not in ours]


def test_bash_completion(lab):
    line = 'eval "$("$0" --print-completion bash)"; _gpulaunch gpulaunch --nproc; echo "${COMPREPLY[@]}"'
    assert lab.spawn("bash", "-c", line, GPULAUNCH).ends(0).out == "--nproc-per-node\n"


def test_env_reaches_the_ranks_of_sruns_bound_tasks(lab, node):
    """Both tasks have GPU 1, so one of them gets a new CUDA_VISIBLE_DEVICES."""
    step = {
        "SLURM_JOB_ID": 77, "SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "localhost",
        "SLURM_STEP_NUM_NODES": 1, "SLURM_STEP_NUM_TASKS": 2, "SLURM_NODEID": 0,
        "SLURM_GPUS_ON_NODE": 3,
    }  # fmt: skip
    script = lab.script("note(f'rate{RANK}', os.environ['RATE'])")
    tasks = [
        lab.spawn(
            *("sh", "-c", 'export SLURM_TASK_PID=$$; exec "$@"', "sh"),
            *(GPULAUNCH, "--no-check", "--env=RATE=0.1", script),
            env=step
            | {"SLURM_PROCID": task, "SLURM_LOCALID": task}
            | {"SLURM_STEP_GPUS": gpus, "CUDA_VISIBLE_DEVICES": gpus},
        )
        for task, gpus in enumerate(["0,1", "1,2"])
    ]
    for task in tasks:
        task.ends(0, alone=False)
    assert [lab.read(f"rate{rank}") for rank in range(3)] == ["0.1"] * 3
