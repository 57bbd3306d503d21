"""The same command lines under the real torchrun and under gpulaunch.

The ranks' arguments must be equal, and their variables too, but for those that "Getting started"
lists. Even those must be equal wherever the page does not explain a difference.
"""

import json
import random
import re
import shlex

import pytest
from lab import ROOT, free_port

PAGE = (ROOT / "docs/getting-started.md").read_text()
TABLE = PAGE.split("### Variables that differ")[1].split("##")[0]
LISTED = {
    name
    for row in TABLE.splitlines()
    if row.startswith("| `")
    for name in re.findall(r"`(\w+)`", row.split("|")[1])
}

# A line may begin with variables, and with "launch" for torch.distributed.launch.
REAL = """
launch --nproc_per_node=2 --master_port=PORT dump.py cfg.py --launcher pytorch
launch --nnodes=1 --node_rank=0 --master_addr=127.0.0.1 --nproc_per_node=2 --master_port=PORT dump.py
launch --nproc_per_node=2 --use_env dump.py
OMP_NUM_THREADS=3 launch --nproc_per_node 2 -m dump x
--standalone --nproc_per_node=3 dump.py
--standalone --nproc_per_node=2 -m dump -- --run=x
--nproc_per_node=2 --rdzv_backend c10d --rdzv_endpoint=localhost:0 --local-ranks-filter 0 --role rank --tee 3 -m dump --module llama
--nnodes 1 --nproc_per_node 2 --rdzv_id 101 --rdzv_backend c10d --rdzv_endpoint localhost:PORT dump.py 50 10
--nproc_per_node 2 --nnodes 1 --master_addr localhost --master_port PORT dump.py
--nnodes 1:1 --nproc-per-node 2 --rdzv-id ID --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:PORT --max-restarts 3 dump.py
--nnodes=1 --nproc_per_node=2 --rdzv_id=101 --rdzv_endpoint=localhost:PORT dump.py
--nproc_per_node 2 --rdzv_endpoint localhost:PORT --rdzv_backend c10d --max_restarts 0 --role H: --tee 3 dump.py
--nproc_per_node=2 --rdzv_id=ID --rdzv_backend=c10d --rdzv_endpoint=localhost dump.py
PET_RDZV_ENDPOINT=localhost:PORT PET_RDZV_BACKEND=c10d PET_NNODES=1:1 PET_NPROC_PER_NODE=2 PET_RDZV_CONF=join_timeout=9,x=y dump.py
PET_NNODES=1 PET_NODE_RANK=0 PET_MASTER_ADDR=localhost PET_MASTER_PORT=PORT RANK=7 WORLD_SIZE=9 MASTER_PORT=1 dump.py
--nnodes=1 --node-rank=0 --nproc-per-node=cpu --rdzv-backend=c10d --rdzv-endpoint=localhost:PORT dump.py
--master_addr localhost --master_port 1 --rdzv_endpoint localhost:PORT --rdzv_backend c10d --max-restarts 0 dump.py
--nnodes=1:1 --nproc_per_node=auto --rdzv-backend=static --rdzv-endpoint=localhost:PORT --master-addr=other dump.py
--rdzv_backend=c10d --rdzv_endpoint=localhost:PORT --rdzv_conf is_host=1 --local_addr 127.0.0.1 dump.py
--nnode=1 --redirect=3 --tee=3 --log_dir logs --local_rank 0 dump.py
--nproc-per-node=2 -- dump.py -- a
--standalone --virtual-local-rank --nproc-per-node=2 -m -- dump '${local_rank}'
CUDA_VISIBLE_DEVICES=5,3 launch --virtual_local_rank --nproc-per-node=2 --use-env dump.py
-mr3 --log-dir /dev/null --signals-to-handle SIGTERM,SIGUSR1 --shutdown-timeout 5 --monitor-interval 0.01 dump
--no-python --nproc-per-node 2 python dump.py '$local_rank' '$$'
--start-method fork --event-log-handler null --logs-specs default --exit-barrier-timeout 9 dump.py -h
"""

CHOICES = {
    "nproc-per-node": ["1", "2", "3"],
    "nnodes": ["1", "1:1"],
    "role": ["trainer", "a b", "训"],
    "max-restarts": ["0", "2"],
    "rdzv-id": ["job", "7"],
    "master-port": ["PORT"],
    "master-addr": ["localhost"],
    "tee": ["0", "3", "0:1,1:2"],
    "log-dir": ["logs"],
    "signals-to-handle": ["SIGTERM"],
    "standalone": [None],
    "virtual-local-rank": [None],
}
SHORTEST = {
    "nproc-per-node": 6,
    "nnodes": 2,
    "role": 2,
    "max-restarts": 4,
    "standalone": 4,
    "tee": 1,
}
ARGUMENTS = [
    "--",
    "-m",
    "--nnodes",
    "2",
    "${local_rank}",
    "$local_rank.x",
    "$$",
    "$HOME",
    "",
    "a b",
    "--tee=3",
    "é",
]


def generate(seed):
    chance = random.Random(seed)
    variables, words = [], []
    for name in chance.sample(sorted(CHOICES), chance.randrange(6)):
        value = chance.choice(CHOICES[name])
        spelling = chance.choice([name, name.replace("-", "_")])
        flag = "--" + spelling[: chance.randint(SHORTEST.get(name, len(name)), len(name))]
        form = chance.choice(["variable", "apart", "joined"])
        if form == "variable":
            variables.append(f"PET_{name.upper().replace('-', '_')}={value or 1}")
        else:
            words += (
                [flag]
                if value is None
                else [flag, value]
                if form == "apart"
                else [f"{flag}={value}"]
            )
    words += chance.choice([["dump.py"], ["--", "dump.py"], ["-m", "dump"]])
    return shlex.join(variables + words + chance.choices(ARGUMENTS, k=chance.randrange(4)))


# One import of torch serves every line.
TORCHRUN = """
    import importlib, json, os, sys
    inherited = dict(os.environ)
    import torch.distributed.launch, torch.distributed.run
    for variables, legacy, words in json.load(open("lines.json")):
        if os.fork() == 0:
            os.environ.clear()
            os.environ.update(inherited | variables)
            (torch.distributed.launch if legacy else torch.distributed.run).main(words)
            os._exit(0)
        assert os.wait()[1] == 0, words
        print(variables["OUT"], "has ended", file=sys.stderr, flush=True)
"""
DUMP = """
    out = os.environ.pop("OUT")
    note(f"{out}.{RANK}", {"argv": sys.orig_argv, "env": dict(os.environ)})
"""


def split(line):
    words = shlex.split(re.sub(r"\bPORT\b", str(free_port()), line))
    variables = {}
    while re.match(r"[A-Z_]+=", words[0]):
        name, value = words.pop(0).split("=", 1)
        variables[name] = value
    return variables, words[0] == "launch", words[words[0] == "launch" :]


def comparable(name, value, theirs, words):
    """Blanks only what the page explains."""
    if name == "TORCHELASTIC_RUN_ID":
        return re.sub(r"^[0-9a-f-]{36}$", "UUID", value)
    if name == "TORCHELASTIC_ERROR_FILE":
        return re.sub(r".*/(attempt_)", r"\1", value)
    if name == "MASTER_PORT":
        return value if int(theirs[name]) < 32768 else "free"
    if name == "MASTER_ADDR":
        return value if int(theirs["MASTER_PORT"]) < 32768 else "this host"
    if name == "TORCHELASTIC_USE_AGENT_STORE":
        return "--no-python" in words or value
    ours = ("GPULAUNCH_JOB_ID", "GPULAUNCH_JOB_PLACE", "GPULAUNCH_HEARTBEAT_FILE")
    if name == "PYTHONPATH":
        return re.sub("^[^:]*/gpulaunch-hook:", "", value)
    return None if name in ours or name.startswith("GPULAUNCH_HOOK") else value


@pytest.mark.parametrize(
    "lines",
    [REAL.strip().splitlines(), [generate(seed) for seed in range(40)]],
    ids=["real", "generated"],
)
@pytest.mark.torch
def test_ranks_get_what_torchrun_gives(lab, lines):
    lab.script(DUMP, "dump.py")
    lab.env["PYTHON_EXEC"] = lab.python
    cases = [split(line) for line in lines]
    lab.write(
        "lines.json",
        json.dumps(
            [
                (variables | {"OUT": f"theirs{i}"}, *rest)
                for i, (variables, *rest) in enumerate(cases)
            ]
        ),
    )
    torchrun = lab.spawn(lab.torch, lab.write("torchrun.py", TORCHRUN))
    # torchrun sleeps for 0.3 s on each line, which is too long for one wait.
    for i in range(len(cases)):
        torchrun.says(f"theirs{i} has ended")
    assert torchrun.wait() == 0, torchrun.err[-3000:]
    for i, (variables, legacy, words) in enumerate(cases):
        lab.launch(
            *["--pass-local-rank"] * legacy, *words, env=variables | {"OUT": f"ours{i}"}
        ).ends(0)
        ranks = len(list(lab.path.glob(f"theirs{i}.*")))
        assert ranks == len(list(lab.path.glob(f"ours{i}.*"))) > 0, lines[i]
        for rank in range(ranks):
            ours, theirs = lab.read(f"ours{i}.{rank}"), lab.read(f"theirs{i}.{rank}")
            assert ours["argv"] == theirs["argv"], lines[i]
            for name in ours["env"].keys() | theirs["env"].keys():
                values = [side["env"].get(name) for side in (ours, theirs)]
                if name in LISTED:
                    values = [comparable(name, value, theirs["env"], words) for value in values]
                assert values[0] == values[1], f"{name} in: {lines[i]}"
