"""What a new user types, and the advice that it gets."""

import re
import shlex
import socket
import sys

import pytest
from fake_node import GIB
from lab import GPULAUNCH, free_port, wait_until
from server import Server, own_uuids

PARSER = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--name')\nparser.parse_args()"


@pytest.mark.parametrize(
    ("typed", "code", "meant"),
    [
        ("bash run.sh", 127, "bash run.sh"),
        ("run.sh 'a b'", 2, "bash run.sh 'a b'"),
        ("./plain", 2, "bash ./plain"),
        ("torchrun --nproc-per-node 2 t.py", 127, "torchrun --nproc-per-node 2 t.py"),
        ("/bin/bash run.sh", 2, "/bin/bash run.sh"),
        (
            "--wait=1h --max-restarts 2 -t3 --detach run.sh",
            2,
            "--wait=1h --detach --tee 3 bash run.sh",
        ),
        (
            "python -u -m torch.distributed.launch t.py",
            127,
            "python -u -m torch.distributed.launch t.py",
        ),
        ("python -m torch.distributed.run t.py", 127, "python -m torch.distributed.run t.py"),
    ],
)
def test_what_starts_its_own_ranks_is_sent_to_exec(lab, node, typed, code, meant):
    lab.write("run.sh", "# trains\r\necho once >>ran\r\n")
    lab.write("plain", "#!/usr/bin/env bash\necho once >>ran\n")
    said = lab.launch("--gpus", "1,2", *shlex.split(typed)).ends(code).err
    assert said.endswith(f" gpulaunch exec --gpus 1,2 {meant}\n") and "--no-python" not in said
    assert not lab.has("ran")


def test_the_advised_command_works(lab, node):
    lab.write("run.sh", 'echo "$CUDA_VISIBLE_DEVICES" >>ran\n')
    advised = lab.launch("--gpus", "1,2", "run.sh").ends(2).err.splitlines()[-1].split()[2:]
    assert "running: bash run.sh" in lab.launch(*advised, env={"GPULAUNCH_NO_CHECK": 1}).ends(0).err
    assert (lab.path / "ran").read_text() == "1,2\n"


@pytest.mark.parametrize(("ranks", "warned"), [(1, False), (2, True)])
@pytest.mark.parametrize("typed", ["./torchrun", "--no-python ./torchrun"])
def test_a_launcher_that_runs_as_several_ranks(lab, typed, ranks, warned):
    lab.write("torchrun", "#!/usr/bin/env python3\n", executable=True)
    said = lab.launch("--nproc-per-node", ranks, *typed.split()).ends(0).err
    assert ("use gpulaunch exec" in said) == warned


def test_python_by_its_path(lab):
    assert "starts Python itself" in lab.launch(sys.executable, lab.script("pass")).ends(2).err


@pytest.mark.parametrize(
    ("typed", "code", "word"),
    [("t.py", 127, "python"), ("./t.py", 126, "python"), ("t.sh", 127, "bash")],
)
def test_exec_with_a_script_alone(lab, typed, code, word):
    lab.write(typed, "")
    assert f"write {word} before its name" in lab.launch("exec", typed).ends(code).err


def test_a_python_in_a_folder_named_sh(lab):
    assert lab.launch(lab.write("tool", "#!/home/sh/bin/python\nprint(1)")).ends(0).out == "1\n"


def test_a_python_script_that_begins_as_a_shell_script_runs(lab):
    lab.write(
        "tool", "#!/bin/sh\n" + "'" * 3 + 'exec\' python "$0" "$@"\n\' ' + "'" * 3 + "\nprint(1)"
    )
    assert lab.launch("tool").ends(0).out == "1\n"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("kill 1", "stop"), ("status", "ps"), ("list", "ps"), ("log", "logs"), ("chek", "check")],
)
def test_another_word_for_a_command(lab, typed, meant):
    said = lab.launch(*typed.split()).ends(127).err
    assert f"did you mean gpulaunch {meant}?" in said and "--no-python" not in said
    assert said.startswith("gpulaunch: there is no command")


@pytest.mark.parametrize(
    ("typed", "code", "advice"),
    [
        ("ps --watch", 2, "unknown option '--watch'; see gpulaunch help ps\n"),
        ("train.py --gpus 0,1", 0, "--gpus went to the script"),
        ("--dry-run --nnodes 2 --rdzv-endpoint 127.0.0.1:1 train.py", 0, "--rdzv-backend c10d"),
        ("--dry-run --nnodes 2 --node-rank 1 train.py", 0, "give --master-addr"),
        ("--node-rank 1 train.py", 2, "give --nnodes and --master-addr"),
    ],
)
def test_an_option_that_is_missing_or_misplaced(lab, typed, code, advice):
    lab.script("pass")
    assert advice in lab.launch(*typed.split()).ends(code).err


def test_a_word_that_is_like_no_command_leads_to_the_help(lab):
    assert "gpulaunch --help lists the commands" in lab.launch("finetune").ends(127).err


@pytest.mark.parametrize(
    ("typed", "count"), [("--gpus 4", 4), ("--num_gpus 2", 2), ("--num-gpus=3", 3)]
)
def test_a_count_of_gpus(lab, node, typed, count):
    assert f"--gpus auto:{count}" in lab.launch(*typed.split(), lab.script("pass")).ends(2).err


def test_one_gpu_number_with_as_many_ranks(lab, node):
    job = lab.ranks(2, "pass", "--gpus", "2", "--no-check")
    assert "--gpus auto:2" in job.ends(0).err


def test_a_number_above_the_count_of_gpus_is_no_count(lab, node):
    assert "auto:" not in lab.launch("--gpus", "5", lab.script("pass")).ends(2).err
    said = lab.launch("--gpus", "auto:5", "--wait", lab.script("pass")).ends(125).err
    assert "has only 4, so waiting cannot help" in said


@pytest.mark.parametrize("options", [[], ["--no-hook"], ["--no-hook", "--tee=3"]])
def test_our_options_after_the_script(lab, options):
    said = lab.launch(*options, lab.script(PARSER), "--detach", "--wait").ends(2).err
    assert "own options go before the script; move --detach, --wait there" in said


def test_an_option_that_the_script_takes_itself_is_not_named(lab):
    assert "go before" not in lab.launch(lab.script(PARSER), "--name=a", "--other").ends(2).err


@pytest.mark.parametrize("blank", [" ", "\t", " \r", "\r"])
@pytest.mark.parametrize(
    "before", ["", "--nproc-per-node 2", "--max-restarts", "train.py --name a"]
)
def test_a_blank_after_the_backslash(lab, before, blank):
    lab.script(PARSER)
    job = lab.spawn("bash", "-c", f"{GPULAUNCH} {before} \\{blank}\n  --rest || exit 9").ends(9)
    assert job.err.count("a space after the backslash") == 1, job.err


@pytest.mark.parametrize("before", ["--gpus 1,2", "train.py", "train.py --name a"])
def test_a_space_after_a_backslash_that_touches_its_word(lab, before):
    lab.script(PARSER)
    job = lab.spawn("bash", "-c", f"{GPULAUNCH} {before}\\ \n  --rest || exit 9").ends(9)
    assert job.err.count("a space after the backslash") == 1, job.err


def test_a_sentence_that_ends_in_a_space_is_left_alone(lab):
    assert "backslash" not in lab.launch(lab.script(PARSER), "--name", "the answer is ").ends(0).err


def test_log_dir_alone(lab):
    assert "add --tee 3" in lab.launch("--log-dir", "logs", lab.script("pass")).ends(0).err
    assert "add --tee 3" not in lab.launch("--log-dir=logs", "-r1", lab.script("pass")).ends(0).err


def test_gpus_that_the_users_own_dead_job_holds(lab, node):
    server = Server(lab, own_uuids(node))
    body = f"from gpu_user import *\nhold(0, 2, memory={GIB}); note('held'); forever()"
    server.spawn(
        "setsid",
        "--fork",
        "python3",
        lab.script(body, "left.py"),
        env={"GPULAUNCH_JOB_ID": "0badc0de"},
    )
    wait_until(lambda: lab.has("held"))
    launch = ("--no-check", "--gpus", "auto:4", lab.script("pass"))
    said = server.run(125, *launch).err
    assert re.search("leftovers .* GPUs 0,2.* gpulaunch clean", said) and "--wait" not in said
    waiter = server.launch("--wait", *launch)
    waiter.says("gpulaunch clean")
    server.run(0, "clean", "--yes")
    waiter.ends(0, alone=False)


@pytest.mark.torch("newest", "1.13")
def test_a_port_that_another_jobs_script_has(lab):
    port = free_port()
    script = lab.script(f"import torch.distributed as d\nd.TCPStore('127.0.0.1', {port}, 1, True)")
    with socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True):
        said = lab.launch("exec", lab.torch, script).ends(1).err
    assert re.search(rf"cause: port {port} is in use by pid \d+ \(.*python", said), said
    assert "MASTER_PORT" not in said
    socket.create_server(("", int(re.search(r"(\d+) is free now", said)[1]))).close()
