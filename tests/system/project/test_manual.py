"""The manual's commands, run as written on stand-in GPUs, and its size and links."""

import contextlib
import re
import signal
from xml.etree import ElementTree

import pytest
from checkup import FAKE_CLOCK
from fake_node import FakeNode
from lab import FAKES, GPULAUNCH, ROOT, wait_until
from machines import H100
from manual import DOCS, PAGES, commands, commands_of, output_of
from server import PUBLIC, Server, own_uuids
from ssh_hosts import SshHosts

# Those of Slurm, pip and CMake are run in test_slurm.py and tests/packages.
HERE = ("gpulaunch", "source", "umask", "(", "man", "for")
# The recipes for frameworks have tests of their own, with those frameworks.
RUN_HERE = [page for page in PAGES if page.name != "recipes.md" and commands_of(page, HERE)]


@pytest.fixture
def server(lab):
    node = own_uuids(FakeNode(lab.path / "node", FAKES, count=8))
    node.set(busbw=400)
    for gpu in range(8):
        node.gpu(gpu, minor=gpu, **H100)
    lab.env |= node.env
    lab.env["PATH"] = f"{PUBLIC}:{lab.path}/bin:{lab.env['PATH']}"
    for name in ("train.py", "evaluate.py", "tools/train.py", "samples/train_ddp.py"):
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


@pytest.mark.parametrize("page", RUN_HERE, ids=lambda page: page.stem)
def test_a_pages_commands_work(lab, server, page):
    followers = []
    for line in commands_of(page, HERE):
        if "--hosts" in line or "--deep" in line:
            continue  # test_the_recipe_for_two_machines and test_deep.py run these
        if "--check-timeout" in line:
            line += "0"  # the page's limit is too short for a busy machine
        if " logs -f" in line:
            followers += start(server, line)
        else:
            (lab.path / "ran").unlink(missing_ok=True)
            for job in start(server, line):
                assert job.wait() == 0, (line, job.err, job.out)
            if ".py" in line and "--dry-run" not in line:
                wait_until(lambda: lab.has("ran"), line)
    assert [follower.wait() for follower in followers] == [0] * len(followers)


def test_the_heartbeat_command_works(lab):
    (line,) = commands("touch ")
    rank = f"{line}; sleep 1000"
    job = lab.launch("--heartbeat-timeout=1", "--no-python", "sh", "-c", rank).ends(124)
    assert "heartbeat file" in job.err


def test_a_job_ends_with_the_program_that_started_it(lab, node):
    page = (ROOT / "docs/getting-started.md").read_text()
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


def test_the_recipe_for_a_labs_server(lab, server):
    (line,) = commands("gpulaunch --gpus auto:2 --wait --max-gpus")
    for _ in range(3):
        server.spawn("bash", "-c", line, env={"LONG": 1})

    def states():
        return sorted(job["state"] for job in server.ps()["jobs"])

    wait_until(lambda: states() == ["queued", "running", "running"])
    wait_until(lambda: sum(gpu["idle"] for gpu in server.ps()["gpus"]) == 4)


def test_the_recipe_for_ci(lab, server):
    (line,) = commands("gpulaunch check --expect-gpus")
    for speed, code in ((400, 0), (100, 1)):
        server.node.set(busbw=speed)
        (job,) = start(server, line)
        assert job.wait() == code, job.out
        assert len(ElementTree.parse(lab.path / "check.xml").findall(".//failure")) == code


@pytest.mark.needs("ssh")
def test_the_recipe_for_two_machines(lab, network):
    lab.env["PATH"] = f"{GPULAUNCH.parent}:{lab.env['PATH']}"
    for name in ("train.py", "samples/train_ddp.py"):
        lab.script("os.write(1, f'ran on {os.uname().nodename}\\n'.encode())", name)
    with contextlib.closing(SshHosts(lab, network)) as hosts:
        hosts.start(2, gpus=4)
        for line in commands(("gpulaunch --hosts", "gpulaunch check --hosts")):
            job = hosts.spawn("bash", "-c", line).ends(0, alone=False)
            if ".py" in line:
                assert set(re.findall(r"ran on (\w+)", job.out)) == {"m1", "m2"}
            hosts.become_idle()


def test_the_manual_shows_what_is_printed(server):
    def shapes(text):
        lines = (" ".join(line.split()) for line in text.splitlines())
        return {re.sub(r"\S*python3|[\d.]*\d", "#", line) for line in lines}

    def printed(line):
        (job,) = start(server, line)
        assert job.wait() == 0, job.err + job.out
        return job.err + job.out

    launch = "gpulaunch --gpus 1,2,3 tools/train.py --launcher pytorch"
    assert shapes(output_of(launch)) <= shapes(printed(launch))
    # The other words of these screens depend on the machine and its users.
    for line, pattern in (
        ("gpulaunch check", r"(?m)^\w{4}  (\S+)  "),
        ("gpulaunch ps", "(GPU) +(STATE)"),
    ):
        shown = re.findall(pattern, output_of(line))
        assert shown and shown == re.findall(pattern, printed(line))


def test_the_manual_is_short():
    assert len(DOCS) <= 10
    assert sum(len(page.read_text().split()) for page in DOCS) <= 18_000


@pytest.mark.parametrize("page", DOCS, ids=lambda page: page.stem)
def test_a_page_begins_with_a_command_and_its_output(page):
    assert re.match(r"# .*\n\n((\S.*\n)+\n)?(## .*\n\n)?    \$ .*\n    [^$]", page.read_text())


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    assert page not in DOCS or f"(docs/{page.name})" in PAGES[0].read_text()
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in anchors, (name, anchor)


@pytest.mark.parametrize("name", ["architecture.md", "contributing.md"])
def test_the_paths_that_a_page_names_exist(name):
    paths = re.findall(r"`([\w.]+/[\w./]*)`", (ROOT / "docs" / name).read_text())
    folders = (ROOT, ROOT / "launcher", ROOT / "tests/system")
    missing = [path for path in paths if not any((each / path).exists() for each in folders)]
    assert [path for path in missing if not path.startswith(("build/", "dist/"))] == []
