"""What each host gets, and the hosts that cannot take part."""

import json
import os
import re
import shutil
import signal
import subprocess
from xml.etree import ElementTree

import pytest
from checkup import FAKE_CLOCK
from cuda_torch import ON_NCCL, PRELOAD
from lab import GPULAUNCH, TORCH_PRELUDE, proc_file, wait_until

pytestmark = pytest.mark.needs("ssh")

DUMP = """
    place = {"host": os.uname().nodename, "folder": os.getcwd(), "python": sys.executable}
    note(f"rank{RANK}", place | {"args": sys.argv[1:], "env": dict(os.environ)})
"""
TOKEN = "hf_" + "Zq81mLx04TnB7vRw2KdY" * 2


def places(lab, count):
    ranks = lab.rank_pids(count)
    assert {rank["env"]["WORLD_SIZE"] for rank in ranks} == {str(count)}
    return [rank["host"] for rank in ranks]


@pytest.mark.parametrize(
    ("listed", "expected"),
    [("gpu2,root@gpu1", "m2 m1"), ("gpu0,gpu1", "m0 m1"), ("gpu1,localhost", "m1 m0")],
)
def test_the_first_host_is_node_0_and_this_machine_needs_no_sshd(lab, hosts, listed, expected):
    hosts.start(2)
    hosts.launch("--hosts", listed, lab.script(DUMP)).ends(0)
    assert places(lab, 2) == expected.split()
    assert hosts[1].logins == 1
    hosts.become_clean()


def test_the_nodes_find_an_address_of_node_0_that_they_reach(lab, network, hosts):
    """ssh reaches each host on a network that the others are not on, and all have docker0."""
    hosts.start(2)
    config = ""
    for host in hosts.remote:
        n = host.number
        network.plug(n, "fast", "front0", f"10.8.{n}.2/24")
        host.run("ip link add name docker0 up type veth peer name veth9; ip link set veth9 up")
        host.run("ip addr add 172.17.0.1/16 dev docker0")
        # A connection to the other host's address on that network then gets no answer.
        host.run("ip route add default dev lan0; echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore")
        config += f"Host gpu{n}\nHostName 10.8.{n}.2\n"
    network.plug(0, "fast", "front0", "10.8.1.1/24", "10.8.2.1/24")
    network.cut(0)
    hosts.configure(config)
    hosts.launch("--hosts=gpu1,gpu2", lab.script(DUMP)).ends(0)
    assert {rank["env"]["MASTER_ADDR"] for rank in lab.rank_pids(2)} < {"10.7.0.2", "fd07::2"}


def test_each_host_gets_the_job_and_keeps_what_is_its_own(lab, hosts):
    hosts.start(1)
    hosts[1].at_login(
        "echo Welcome; printf '{\"no\": line end'; echo News >&2\nexport NCCL_IB_HCA=own"
    )
    args = ["it's $(touch run) `touch run`; *", "", 'two\nlines \\ " 训', "--hosts=x", "\udcff"]
    job = {
        "NCCL_DEBUG": "INFO",
        "TORCH_HOME": "/a b",
        "PYTORCH_X": "$(touch run)",
        "OMP_NUM_THREADS": "3",
    }
    job |= {"HF_HOME": "/hf", "WANDB_MODE": "offline", "PYTHONHASHSEED": "7", "NAMED": "'\n"}
    job |= {"LD_LIBRARY_PATH": lab.env["LD_LIBRARY_PATH"], "PATH": lab.env["PATH"]}
    own = {"NCCL_SOCKET_IFNAME": "lan0", "GLOO_SOCKET_IFNAME": "lan0", "NCCL_HOSTID": "desk"}
    own |= {"NCCL_IB_HCA": "mlx5_0", "CUDA_VISIBLE_DEVICES": "7"}
    tokens = {"HF_TOKEN": TOKEN, "WANDB_API_KEY": TOKEN[3:]}
    folder = lab.path / "it's a $folder"
    script = lab.script(DUMP, f"{folder.name}/my train.py").split("/")[1]
    words = ["--hosts=gpu0,gpu1", "--env=NAMED", "--env=GIVEN=1", "--role=boss", script, *args]
    env = job | own | tokens | {"UNRELATED": "1", "PET_MAX_RESTARTS": "5"}
    done = hosts.spawn("env", "-C", folder, GPULAUNCH, *words, env=env).ends(0)

    here, there = (json.loads((folder / f"rank{rank}").read_text()) for rank in range(2))
    job |= {"GIVEN": "1", "ROLE_NAME": "boss", "TORCHELASTIC_MAX_RESTARTS": "5"}
    for rank in here, there:
        assert (rank["folder"], rank["python"], rank["args"]) == (
            str(folder),
            str(lab.python),
            args,
        )
        assert rank["env"].items() >= job.items()
        assert not rank["env"].keys() & {*tokens, "UNRELATED", "GPULAUNCH_SECRET"}
    assert here["env"].items() >= own.items()
    assert there["env"]["NCCL_IB_HCA"] == "own"
    assert not there["env"].keys() & {"NCCL_HOSTID", "CUDA_VISIBLE_DEVICES"}
    assert len([line for line in done.err.splitlines() if all(t in line for t in tokens)]) == 1
    assert TOKEN[3:] not in done.err and done.out == "" and not list(lab.path.rglob("run"))


def secret_on(host):
    variables = "".join(proc_file(pid, "environ") for pid in host.named("gl-supervisor"))
    return re.search(r"GPULAUNCH_SECRET=([^\0]{20,})", variables)[1]


def test_the_remote_command_is_fixed_and_each_job_has_a_secret(lab, hosts):
    hosts.start(2)
    lab.write(
        "bin/reach", '#!/bin/sh\nprintf "%s\\0" "$@" >"asked.$1"; exec ssh -T "$@"', executable=True
    )
    script = lab.script(DUMP + "    wait_for('go')")
    options = ["--ssh=bin/reach", "--hosts=gpu1,gpu2", "--env=HF_TOKEN", "--env=A=a-value"]
    job = hosts.launch(*options, script, "an-argument", env={"HF_TOKEN": TOKEN})
    ranks = lab.rank_pids(2)
    assert [rank["env"]["HF_TOKEN"] for rank in ranks] == [TOKEN] * 2
    asked = [(lab.path / f"asked.gpu{n}").read_text().split("\0")[1:-1] for n in (1, 2)]
    assert asked[0] == asked[1] and len(asked[0]) == 1
    assert not re.search(f"{script}|an-argument|a-value|{lab.path}", asked[0][0])
    (secret,) = {secret_on(host) for host in hosts.remote}
    for pid in (pid for host in hosts.all for pid in host.processes()):
        assert not re.search(f"{TOKEN}|{secret}", proc_file(pid, "cmdline"))
    lab.tell("go")
    job.ends(0)
    assert not [f for f in hosts[0].files() if re.search(f"{TOKEN}|{secret}", f.read_text())]

    (lab.path / "go").unlink(), (lab.path / "rank0").unlink()
    hosts.launch("--hosts=gpu1,gpu2", script)
    lab.read("rank0")
    assert secret_on(hosts[1]) != secret


def test_gpulaunch_is_found_at_the_same_path_or_on_the_jobs_path(lab, hosts):
    hosts.start(2)
    (lab.path / "mine").mkdir()
    (lab.path / "theirs").mkdir()
    shutil.copy(GPULAUNCH, lab.path / "mine")
    hosts[2].hide("mine")
    hosts[2].run(f"mount --bind {GPULAUNCH.parent} theirs")
    env = {"PATH": f"{lab.env['PATH']}:{lab.path}/theirs"}
    hosts.spawn("mine/gpulaunch", "--hosts=gpu1,gpu2", lab.script(DUMP), env=env).ends(0)
    assert places(lab, 2) == ["m1", "m2"]


def test_gpus_come_from_the_host_the_option_or_the_machine(lab, hosts):
    hosts.start(2, gpus=3)

    def gpus(count, *words):
        hosts.launch("--no-check", *words, lab.script(DUMP)).ends(0)
        ranks = zip(places(lab, count), lab.rank_pids(count), strict=True)
        return {host: rank["env"].get("CUDA_VISIBLE_DEVICES") for host, rank in ranks}

    assert gpus(5, "--hosts=gpu1,gpu2:2,0") == {"m1": None, "m2": "2,0"}
    assert gpus(3, "--hosts=gpu1,gpu2:1-2", "--gpus=1") == {"m1": "1", "m2": "1,2"}
    lab.write("hostfile", "gpu2 slots=1\ngpu1:2\n")
    gpus(3, "--hostfile=hostfile")
    assert places(lab, 3) == ["m2", "m1", "m1"]


def test_one_table_has_every_host_that_cannot_take_part(lab, hosts):
    hosts.start(10, gpus=1)
    for name in ("bin", "old", "code", "work/today"):
        (lab.path / name).mkdir(parents=True)
    shutil.copy(GPULAUNCH, lab.path / "bin")
    version = lab.launch("--version").ends(0).out.split()[1].encode()
    other = GPULAUNCH.read_bytes().replace(version, b"9" + version[1:])
    lab.write("old/gpulaunch", "", executable=True).write_bytes(other)
    script = lab.path / lab.script("note('started')", "code/train.py")
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", lab.path / "wrong"], check=True)

    hosts.configure("Host gpu1\nPort 9\nHost gpu3\nHostKeyAlias new\n")
    hosts[2].run("mount --bind wrong.pub ssh/key.pub")
    hosts[4].hide("bin")
    hosts[5].run("mount --bind old bin")
    hosts[6].hide("work")
    hosts[7].hide("code")
    hosts[8].hide(lab.python.parent)
    causes = {
        "gpu1": "refused",
        "gpu2": "key",
        "gpu3": "host key",
        "gpu4": "gpulaunch",
        "nowhere": "resolve",
    }
    causes |= {"gpu5": f"9{version[1:].decode()}", "gpu6": "folder", "gpu7": "train.py"}
    causes |= {"gpu8": "python", "gpu9": "GPU"}
    listed = "--hosts=gpu10,gpu[1-8],gpu9:0-1,nowhere"
    command = ["env", "-C", "work/today", lab.path / "bin/gpulaunch", listed, script]
    # At a terminal ssh would ask for a password, and about the host key.
    main, terminal = os.openpty()
    with open(main, "rb"), open(terminal, "rb") as tty:
        job = hosts.spawn("setsid", "-cw", *command, stdin=tty, start_new_session=False).ends(125)
    rows = re.split(r"(?m)^(?:gpulaunch:)? *(gpu\d+|nowhere)\b", job.err)
    rows = dict(zip(rows[1::2], rows[2::2], strict=True))
    assert rows.keys() == causes.keys(), job.err
    for host, cause in causes.items():
        assert cause.lower() in rows[host].lower(), job.err
    assert not list(lab.path.rglob("started"))
    hosts.become_clean()


def test_a_host_that_never_answers_is_listed(lab, hosts, is_whole):
    """One's kernel accepts the connection, and its sshd says nothing. Another's login starts a
    different shell, which is only noticed after half a minute."""
    hosts.start(3)
    hosts[2].sshd.send_signal(signal.SIGSTOP)
    hosts[3].at_login("exec sh" * is_whole)
    job = hosts.launch("--hosts=gpu[1-3]", lab.script("note('started')")).ends(125, limit=30)
    assert "gpu2" in job.err and ("gpu3" in job.err or not is_whole)
    assert not lab.has("started")
    hosts.become_clean()


def test_what_a_login_starts_stays_and_no_ssh_master_does(lab, hosts):
    hosts.start(1)
    hosts.configure(f"ControlMaster auto\nControlPersist 1h\nControlPath {lab.path}/mux")
    hosts[1].at_login("sleep 1000 &")  # it keeps the connection's output open
    job = hosts.launch("--hosts=gpu1", "--quiet", "--no-python", "true").ends(0, alone=False)
    assert job.err == ""
    wait_until(lambda: hosts.processes() == {"m1": dict.fromkeys(hosts[1].named("sleep"), "sleep")})


def test_many_hosts_pass_a_jump_host_with_sshds_default_limit(lab, hosts, is_whole):
    count = 64 if is_whole else 20
    hosts.start(count, jump=True, shell="/bin/sh")
    job = hosts.launch(f"--hosts=gpu[1-{count}]", "--no-python", "hostname").ends(0, alone=False)
    assert sorted(job.out.split()) == sorted(host.name for host in hosts.remote)
    assert "MaxStartups" not in hosts.jump.log.read_text()
    hosts.become_clean()


def test_check_gives_one_table_and_one_file(lab, hosts):
    hosts.start(3, gpus=2)
    hosts[2].gpus.fault("speed", 2, without=30)
    options = [
        "check",
        "--hosts=gpu[1-3]",
        "--no-python",
        f"--env=LD_PRELOAD={FAKE_CLOCK['LD_PRELOAD']}",
    ]
    out = hosts.launch(*options).ends(0).out
    assert len(re.findall(r"(?m)^.*\b(m|gpu)2 .*\d < \d", out)) == 1, out
    assert not re.search(r"(?m)^.*\b(m|gpu)[13] .*\d < \d", out)
    assert all(re.search(rf"\b(m|gpu){n} ", out) for n in (1, 3))

    hosts[3].gpus.gpu(1, ecc=1, recovery=-1)
    job = hosts.launch(*options, "--json", "--junit=all.xml").ends(1)
    assert json.loads(job.out)["ok"] is False and "gpu.ecc" in job.out
    (file,) = lab.path.glob("all*")
    failures = [
        case for case in ElementTree.parse(file).iter("testcase") if case.findall("failure")
    ]
    (ecc,) = [ElementTree.tostring(case).decode() for case in failures if "ecc" in case.get("name")]
    assert re.search(r"\b(m|gpu)3\b", ecc)
    hosts.become_clean()


@pytest.mark.torch
def test_a_gloo_job(lab, hosts):
    hosts.start(1)
    body = "dist.init_process_group('gloo'); dist.all_reduce(x := torch.tensor([RANK + 1])); print(int(x))"
    job = hosts.launch("--hosts=gpu1,gpu0", "--python", lab.torch, lab.script(TORCH_PRELUDE + body))
    assert job.ends(0).out == "3\n3\n"
    hosts.become_clean()


@pytest.mark.torch
def test_a_job_on_the_nccl_back_end(lab, hosts):
    hosts.start(2, gpus=1)
    body = "dist.all_reduce(x := ones(4)); print(x[0].item()); dist.destroy_process_group()"
    options = [
        "--python",
        lab.torch,
        f"--env=LD_PRELOAD={PRELOAD['LD_PRELOAD']}",
        "--report=report.json",
    ]
    job = hosts.launch("--hosts=gpu1,gpu2", *options, lab.script(ON_NCCL + body)).ends(0)
    assert job.out == "2.0\n2.0\n" and lab.report["cluster"]["nodes"] == 2
    hosts.become_clean()
