"""--hosts and --hostfile, as far as they need no sshd."""

import re

import pytest

WHERE = "note(f'rank{RANK}', [os.environ['WORLD_SIZE'], os.environ.get('CUDA_VISIBLE_DEVICES')])"
# As ssh fails when no server listens.
NO_SERVER = """\
    #!/bin/sh
    echo "$2" >>tried
    echo "ssh: connect to host $2 port 22: Connection refused" >&2
    exit 255
"""


@pytest.fixture
def launch(lab):
    lab.write("reach", NO_SERVER, executable=True)
    lab.script(WHERE)
    return lambda *words: lab.launch("--ssh", "./reach 'one word'", *words, "train.py")


def tried(lab):
    return sorted((lab.path / "tried").read_text().splitlines()) if lab.has("tried") else []


def test_each_host_of_a_list_is_tried_once_and_reported(lab, launch):
    job = launch("--hosts", "ann@gpu[08-10],a:0-3,b:2,3,10.1.2.3,r[1,3]n[1-2]:1").ends(125)
    names = ["10.1.2.3", "a", "ann@gpu08", "ann@gpu09", "ann@gpu10", "b"]
    assert tried(lab) == [*names, "r1n1", "r1n2", "r3n1", "r3n2"]
    assert "refused" in job.err and not lab.has("rank0")


@pytest.mark.parametrize(
    ("words", "ranks", "gpus"),
    [
        (["localhost"], 4, None),
        (["localhost:3,1"], 2, "3,1"),
        (["localhost", "--gpus=1-2"], 2, "1,2"),
        (["localhost:0", "--gpus=1-2"], 1, "0"),
    ],
)
def test_this_machine_needs_no_ssh_and_uses_the_gpus_that_were_named(lab, node, words, ranks, gpus):
    lab.launch("--no-check", "--hosts", *words, lab.script(WHERE)).ends(0)
    assert lab.read(f"rank{ranks - 1}") == [str(ranks), gpus]


def test_a_host_without_gpus_has_one_rank_and_the_variable_is_not_read(lab):
    lab.launch("--hosts", "localhost", lab.script(WHERE)).ends(0)
    assert lab.read("rank0") == ["1", None]
    lab.launch("train.py", env={"GPULAUNCH_HOSTS": "-a", "GPULAUNCH_HOSTFILE": "none"}).ends(0)


@pytest.mark.parametrize(
    "text",
    [
        "localhost slots=2\n",
        "localhost:2",
        "\ufeff# our server\r\n\r\n \tlocalhost\tslots=2  max_slots=8 # the new one\r\n\r\n",
        "localhost slots = 2 max-slots=8\n",
    ],
)
def test_a_hostfile_as_people_save_it(lab, text):
    (lab.path / "hostfile").write_bytes(text.encode())
    lab.launch("--hostfile", "hostfile", lab.script(WHERE)).ends(0)
    assert lab.read("rank1")[0] == "2"


def test_the_names_in_a_hostfile_reach_ssh_clean(lab, launch):
    (lab.path / "hostfile").write_bytes("\ufeffa\r\n#b\r\nann@c:4\r\nd\tslots=1\r\ne#f".encode())
    launch("--hostfile", "hostfile").ends(125)
    assert tried(lab) == ["a", "ann@c", "d", "e"]


NO_NAMES = ["-oProxyCommand=true", "-v@a", "ann@-v", "a;b", "$(a)", "a[1-", "a[3-1]", "@", ":1"]


def test_a_bad_line_is_named_and_nothing_is_tried(lab, launch):
    numbers = ["b slots=0", "b slots=two", "b slots=", "b slots=99999999999", "b:x", "b gpus=2"]
    for line in [*NO_NAMES, *numbers, "b c", "b\0c"]:
        lab.write("hostfile", f"# first\na slots=1\n{line}\n")
        job = launch("--hostfile", "hostfile")
        assert job.wait() == 2 and "line 3" in job.err, (line, job.err)
    assert tried(lab) == []


def test_a_bad_list_or_command_line_is_refused_and_nothing_is_tried(lab, launch):
    lab.write("empty", "# nothing\n")
    lab.write("good", "a\n")
    lists = [*NO_NAMES, "", "a,", "a:", "a[1-99999999]", "a,a"]
    lines = [[f"--hosts={one}"] for one in lists]
    lines += [[f"--hostfile={name}"] for name in ("absent", "empty", ".", "/dev/zero")]
    others = [
        "--hostfile=good",
        "--nnodes=3",
        "--node-rank=1",
        "--standalone",
        "--ssh='a",
    ]
    for words in lines + [["--hosts=a,b", other] for other in others]:
        job = launch(*words)
        assert job.wait() == 2 and re.search("--host|--ssh", job.err), (words, job.err)
    assert tried(lab) == []


def test_an_ssh_command_that_does_not_exist_is_named(lab):
    job = lab.launch("--ssh=./absent", "--hosts=a,b", lab.script(WHERE))
    assert "./absent" in job.ends(125).err


def test_a_dry_run_starts_nothing(lab):
    out = lab.launch("--dry-run", "--hosts=localhost", lab.script(WHERE), "--lr=1").ends(0).out
    assert "train.py --lr=1" in out and not lab.has("rank0")
