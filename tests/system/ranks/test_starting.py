"""The ranks' command and environment, the interpreter, the port, and bad input."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import uuid

import pytest
from lab import GPULAUNCH, free_port

DUMP = "note(f'rank{RANK}', {'env': dict(os.environ), 'argv': sys.orig_argv, 'sid': os.getsid(0) == os.getpid()})"


def test_command_and_environment(lab):
    lab.launch(
        "--nproc_per_node=2",
        lab.script(DUMP),
        "--launcher",
        "a b",
        "${local_rank}",
        env={"RANK": 9, "KEPT": "é"},
    ).ends(0)
    first, second = lab.read("rank0"), lab.read("rank1")
    assert second["argv"] == [str(lab.python), "-u", "train.py", "--launcher", "a b", "1"]
    assert second["sid"]
    expected = {
        "RANK": "1",
        "LOCAL_RANK": "1",
        "ROLE_RANK": "1",
        "GROUP_RANK": "0",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "ROLE_WORLD_SIZE": "2",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": first["env"]["MASTER_PORT"],
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "OMP_NUM_THREADS": "1",
        "KEPT": "é",
    }
    assert {name: second["env"].get(name) for name in expected} == expected
    uuid.UUID(second["env"]["TORCHELASTIC_RUN_ID"])
    assert not [name for name in second["env"] if name.startswith(("NCCL_", "CUDA_"))]


def test_the_users_settings_win_over_our_defaults(lab):
    mine = {"OMP_NUM_THREADS": "7", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "NCCL_DEBUG": "WARN"}
    lab.ranks(2, DUMP, env=mine).ends(0)
    assert mine.items() <= lab.read("rank0")["env"].items()


def test_nccl_options(lab):
    lab.ranks(1, DUMP, "--nccl-ifname", "lo\r", "--nccl-debug", "info").ends(0)
    env = lab.read("rank0")["env"]
    assert (env["NCCL_SOCKET_IFNAME"], env["NCCL_DEBUG"]) == ("lo", "INFO")
    assert "OMP_NUM_THREADS" not in env and "GLOO_SOCKET_IFNAME" not in env


def test_a_cpu_job_says_once_that_nothing_was_checked(lab):
    job = lab.ranks(2, "pass").ends(0)
    assert job.err.count("no check was run") == 1 and len(job.err.splitlines()) == 2
    assert lab.ranks(2, "pass", "--quiet").ends(0).err == ""


def test_module_and_program(lab):
    lab.script("print(__name__, sys.argv[1:])", "package/tool.py")
    assert lab.launch("-m", "package.tool", "--", "--x").ends(0).out == "__main__ ['--x']\n"
    job = lab.launch("run", "--no-python", "printenv", "TORCHELASTIC_USE_AGENT_STORE").ends(0)
    assert job.out == "False\n"


def test_ranks_inherit_standard_input(lab):
    job = lab.launch("--no-python", "cat", stdin=subprocess.PIPE)
    job.process.communicate(b"typed")
    assert job.ends(0).out == "typed"


def test_a_users_json_py_does_not_reach_our_helpers(lab, node):
    lab.write("json.py", "raise SystemExit('shadowed')")
    lab.write("select.py", "raise SystemExit('shadowed')")
    job = lab.launch("--gpus", "0,1", lab.script("pass", "tools/train.py")).ends(0)
    assert "warning" not in job.err


def test_the_order_of_interpreters(lab):
    def interpreter(name):
        return lab.write(
            f"{name}/bin/python",
            f'#!/bin/sh\n[ "$1" = -u ] && echo {name}\nexit 0\n',
            executable=True,
        )

    def chosen(*args, launcher=GPULAUNCH, **env):
        return lab.spawn(launcher, *args, lab.script("print('path')"), env=env).ends(0).out.strip()

    active = {"CONDA_PREFIX": interpreter("conda").parents[1]}
    beside = shutil.copy(GPULAUNCH, interpreter("beside").parent)
    assert chosen() == "path"
    assert chosen(**active) == "conda"
    assert chosen(launcher=beside, **active) == "conda"
    (lab.path / "beside/lib/python3.9/site-packages/torch").mkdir(parents=True)
    assert chosen(launcher=beside, **active) == "beside"
    folders = [f"{lab.path}/{name}/bin" for name in ("beside", "conda")]
    assert chosen(launcher="gpulaunch", PATH=":".join(folders), **active) == "beside"
    assert chosen(launcher="gpulaunch", PATH=":".join(folders[::-1]), **active) == "conda"
    assert chosen(launcher=beside, PYTHON_EXEC=interpreter("variable")) == "variable"
    interpreter("option")
    assert chosen("--python=~/option/bin/python", PYTHON_EXEC="python3") == "option"


def test_dry_run_prints_lines_that_a_shell_can_run(lab, node):
    script = lab.script("note('ran', [os.environ['CUDA_VISIBLE_DEVICES'], RANK, sys.argv[1]])")
    awkward = "it's $(a) \x1b[2J 训\n"
    lines = lab.launch("--gpus", "3,1", "--dry-run", script, awkward).ends(0).out.splitlines()
    assert len(lines) == 2 and "\x1b" not in lines[0]
    assert not lab.has("ran") and node.touched == []
    lab.spawn("bash", "-c", lines[1]).ends(0)
    assert lab.read("ran") == ["3,1", 1, awkward]


def test_a_given_port_is_used(lab):
    port = free_port()
    lab.ranks(1, DUMP, "--master-addr", "localhost", "--master-port", port).ends(0)
    env = lab.read("rank0")["env"]
    assert (env["MASTER_ADDR"], env["MASTER_PORT"], env["TORCHELASTIC_RUN_ID"]) == (
        "localhost",
        str(port),
        "none",
    )
    lab.ranks(1, DUMP, "--standalone", "--master-port", port).ends(0)
    assert lab.read("rank0")["env"]["MASTER_PORT"] != str(port)


def test_a_busy_port_is_left_to_its_holder(lab):
    with socket.create_server(("127.0.0.1", free_port())) as server:
        port = server.getsockname()[1]
        job = lab.ranks(1, DUMP, "--master-port", port).ends(0)
    assert f"port {port} is in use by pid {os.getpid()} (" in job.err
    assert f"takes port {lab.read('rank0')['env']['MASTER_PORT']}" in job.err


@pytest.mark.parametrize("how", [["--no-python", "python"], []], ids=["program", "python"])
def test_jobs_started_together_never_share_a_port(lab, how):
    script = lab.script("note(sys.argv[1], os.environ['MASTER_PORT']); wait_for('go')")
    port = free_port()
    jobs = [lab.launch("--master-port", port, *how, script, f"port{i}") for i in range(8)]
    ports = [lab.read(f"port{i}") for i in range(8)]
    lab.tell("go")
    assert len(set(ports)) == 8 and str(port) in ports
    assert [job.wait() for job in jobs] == [0] * 8


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("", 2, "no script was given"),
        ("--nproc-per-node 0 train.py", 2, "--nproc-per-node '0'"),
        ("--nproc-per-node gpu train.py", 2, "give a number, or auto"),
        (
            "--nccl-ifname eth99 train.py",
            2,
            "'eth99': no running interface with an address matches; choose from lo",
        ),
        ("--report nowhere/r.json train.py", 2, "--report 'nowhere/r.json': No such file"),
        ("--nccl-lib ./libnccl.so train.py", 2, "--nccl-lib './libnccl.so'"),
        ("--gpus 0 train.py", 2, "this node has no GPU"),
        ("absent.py", 127, "cannot open the script 'absent.py'"),
        ("python train.py", 127, "gpulaunch starts Python itself"),
        ("--python ./absent train.py", 127, "--python './absent'"),
        ("--no-python absent", 127, "cannot run 'absent'"),
        ("--no-python ./train.py", 126, "write python before"),
        ("--no-python /etc/passwd", 126, "chmod +x"),
        ("--no-python ./windows.sh", 127, "Windows line endings"),
        ("--no-python ./headless", 126, "needs a #! line"),
    ],
)
def test_bad_input_names_its_cause(lab, line, code, words):
    lab.script("note('ran')")
    lab.write("windows.sh", "#!/bin/sh\r\ntrue\r\n", executable=True)
    lab.write("headless", "true\n", executable=True)
    job = lab.launch(*shlex.split(line)).ends(code)
    assert words in job.err and not lab.has("ran")
    assert all(line.startswith("gpulaunch: ") for line in job.err.splitlines())


def test_an_inherited_interface_that_is_absent_is_named_with_its_source(lab):
    conf = lab.write(".nccl.conf", "NCCL_SOCKET_IFNAME=eth99\n")
    job = lab.ranks(1, DUMP).ends(0)
    assert f"NCCL_SOCKET_IFNAME='eth99', from {conf}, matches no interface" in job.err
    assert "NCCL_SOCKET_IFNAME" not in lab.read("rank0")["env"]
    assert "warning" not in lab.ranks(1, DUMP, env={"NCCL_SOCKET_IFNAME": "lo"}).ends(0).err


def test_users_text_stays_text(lab):
    name = os.fsdecode(b'a"\x1b[2J\xff\n.py')
    job = lab.launch(name).ends(127)
    assert "\x1b" not in job.err and "\\x1b[2J\\xff" in job.err
    lab.write(name, "no program", executable=True)
    lab.launch("--report", "report.json", "--no-python", f"./{name}").ends(126)
    assert 'a"\x1b[2J\ufffd\n.py' in lab.report["cause"]["message"]


def test_a_report_to_standard_output_keeps_what_is_there(lab):
    job = lab.launch("--report", "/dev/stdout", lab.script("print('first')")).ends(0)
    first, report = job.out.split("\n", 1)
    assert first == "first" and json.loads(report)["exit_code"] == 0


def test_a_report_to_a_shared_or_blocked_stream(lab):
    job = lab.spawn(
        "sh",
        "-c",
        '"$@" >log 2>&1',
        "sh",
        GPULAUNCH,
        "--quiet",
        "--report",
        "/dev/stdout",
        "--no-python",
        "false",
    ).ends(1)
    assert json.JSONDecoder().raw_decode((lab.path / "log").read_text())[0]["exit_code"] == 1
    job = lab.launch(
        "--report", "/dev/stdout", "--no-python", "timeout", "0.5", "yes", stdout=subprocess.PIPE
    )
    assert "cannot write the report" in job.ends(124).err
    job.process.stdout.close()


def test_an_earlier_report_does_not_outlive_a_kill(lab):
    lab.ranks(1, "pass").ends(0)
    job = lab.ranks(1, "idle()")
    lab.rank_pids(1)
    lab.kill(lab.named("gl-supervisor"))
    job.ends(137)
    assert not lab.has("report.json")
