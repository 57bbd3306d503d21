"""The manual's commands, run as written on eight stand-in GPUs, and its links."""

import re
import signal

import pytest
from checkup import FAKE_CLOCK, HEALTHY_CARD
from fake_node import FakeNode
from lab import FAKES, GPULAUNCH, ROOT, wait_until
from manual import PAGES, commands, commands_of
from server import PUBLIC, Server, own_uuids

# Those of Slurm, pip and CMake are run in test_slurm.py and tests/packages.
HERE = ("gpulaunch", "source", "umask", "(", "man", "for")


@pytest.fixture
def server(lab):
    node = own_uuids(FakeNode(lab.path / "node", FAKES, count=8))
    node.set(busbw=400)
    for gpu in range(8):
        node.gpu(gpu, minor=gpu, memory=80 << 30, **HEALTHY_CARD)
    lab.env |= node.env
    lab.env["PATH"] = f"{PUBLIC}:{lab.path}/bin:{lab.env['PATH']}"
    for name in ("train.py", "evaluate.py", "tools/train.py"):
        lab.script("note('ran'); os.environ.get('LONG') and forever()", name)
    lab.write("tools/dist_train.sh", "python3 train.py")
    lab.write("bin/accelerate", '#!/bin/sh\nexec python3 "$2"', executable=True)
    lab.write("hosts", "127.0.0.1 localhost gpu01\n")
    server = Server(lab, node)
    server.shell("mount --bind hosts /etc/hosts")
    return server


def start(server, line):
    """On as many nodes as it needs; these share the GPUs, so they cannot be checked."""
    env = {"LONG": "1" * ("--name baseline" in line)} | (
        FAKE_CLOCK if "--launcher" in line or " check" in line else {}
    )
    lines = [line]
    if "--nnodes" in line:
        lines.append(line.replace("--node-rank 1", "--node-rank 0"))
        env = {"PET_RDZV_CONF": "last_call_timeout=0", "GPULAUNCH_NO_CHECK": 1}
    return [server.spawn("bash", "-c", each, env=env) for each in lines]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if commands_of(p, HERE)], ids=lambda page: page.stem
)
def test_a_pages_commands_work(lab, server, page):
    followers = []
    for line in commands_of(page, HERE):
        if " logs -f" in line:
            followers += start(server, line)
        else:
            (lab.path / "ran").unlink(missing_ok=True)
            for job in start(server, line):
                assert job.wait() == 0, (line, job.err, job.out)
            if ".py" in line:
                wait_until(lambda: lab.has("ran"), line)
    assert [follower.wait() for follower in followers] == [0] * len(followers)


def test_the_heartbeat_command_works(lab):
    (line,) = commands("touch ")
    rank = f"{line}; sleep 1000"
    job = lab.launch("--heartbeat-timeout=1", "--no-python", "sh", "-c", rank).ends(124)
    assert "heartbeat file" in job.err


def test_a_job_ends_with_the_program_that_started_it(lab, node):
    page = (ROOT / "docs/containment.md").read_text()
    example = re.search(r"(?m)^    import ctypes.*\n(?:    .*\n|\n)+", page)[0]
    lab.script("signal.signal(signal.SIGTERM, lambda *_: (note('saved'), sys.exit())); idle()")
    env = {"PATH": f"{GPULAUNCH.parent}:{lab.env['PATH']}"}
    program = lab.spawn("python3", lab.write("sweep.py", example), env=env)
    lab.rank_pids(2)
    program.signal(signal.SIGKILL)
    wait_until(lambda: not lab.processes())
    assert lab.has("saved")


def test_the_scripts_that_it_names_are_executable():
    for line in commands(("samples/", "tests/", "packaging/")):
        assert (ROOT / line.split()[0]).stat().st_mode & 0o100


def test_the_readme_shows_what_is_printed(server):
    def shape(line):
        return re.sub(r"\S*python3|\d+ warnings?|[\d.]*\d", "#", " ".join(line.split()))

    shown = re.findall(r"(?m)^    \$ (gpulaunch.*)\n((?:    [^$].*\n)+)", PAGES[0].read_text())
    assert len(shown) == 2
    for line, output in shown:
        (job,) = start(server, line)
        job.wait()
        printed = {shape(each) for each in (job.err + job.out).splitlines()}
        assert {shape(each) for each in output.splitlines()} - printed <= {"..."}, job.err + job.out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors, (name, anchor)
