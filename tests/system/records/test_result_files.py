"""--report and --junit replace nothing but earlier results of ours."""

import json
import os
import socket
import stat
from xml.etree import ElementTree

import pytest
from lab import GPULAUNCH
from nodes import Nodes, all_end

TRUE = ("--no-python", "true")


def exit_code(file):
    return json.loads(file.read_text())["exit_code"]


@pytest.mark.parametrize(
    "content",
    [
        "print('train')\n",
        '{"schema": 1, "exit_code": 0}\n',
        '<?xml version="1.0"?>\n<testsuites>\n<testsuite name="pytest"/>\n</testsuites>\n',
    ],
)
@pytest.mark.parametrize("command", [("--report", "link", *TRUE), ("check", "--junit", "link")])
def test_a_file_of_the_users_is_refused(lab, content, command):
    file = lab.write("train.py", content)
    (lab.path / "link").symlink_to("train.py")
    assert "is not an earlier report" in lab.launch(*command).ends(2).err
    assert file.read_text() == content


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["absent.py"], 127),
        (["--gpus", "9", *TRUE], 2),
        (["--log-dir", "/proc/logs", *TRUE], 2),
        (["--nccl-ifname", "none0", *TRUE], 2),
        (["--dry-run", *TRUE], 0),
    ],
)
def test_nothing_is_touched_for_a_bad_command_line(lab, node, words, code):
    lab.launch("--report", "new.json", *words).ends(code)
    lab.launch("--report", "old.json", "--no-python", "false").ends(1)
    lab.launch("--report", "old.json", *words).ends(code)
    assert not lab.has("new.json") and exit_code(lab.path / "old.json") == 1


def test_an_earlier_junit_file_is_replaced_only_by_a_good_command(lab, healthy):
    check = ("check", "--no-python", "--junit", "out.xml", "--gpus")
    lab.launch(*check, "0").ends(0)
    lab.launch(*check, "9").ends(2)
    assert "on GPU 0" in (lab.path / "out.xml").read_text()
    lab.launch(*check, "1").ends(0)
    assert "on GPU 1" in (lab.path / "out.xml").read_text()


def test_the_junit_file_of_several_hosts_is_replaced(lab):
    suites = '<testsuite name="gpulaunch check">\n</testsuite>\n' * 2
    file = lab.write("out", f'<?xml version="1.0"?>\n<testsuites>\n{suites}</testsuites>\n')
    lab.launch("--report=out", *TRUE).ends(0)
    assert exit_code(file) == 0


def test_links_and_modes_stay(lab):
    target, link, second = (lab.path / name for name in ("out/r.json", "link", "second"))
    target.parent.mkdir()
    link.symlink_to("out/r.json")
    lab.launch("--report", link, *TRUE).ends(0)
    target.chmod(0o640)
    lab.launch("--report", link, "--no-python", "false").ends(1)
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o640
    assert exit_code(target) == 1
    os.link(target, second)
    lab.launch("--report", link, *TRUE).ends(0)
    assert exit_code(second) == 0 and os.listdir(target.parent) == ["r.json"]


def test_a_file_that_our_output_goes_to(lab):
    log = lab.write("log", "earlier\n")
    command = (GPULAUNCH, "--quiet", "--report", "log", "--no-python", "echo", "rank")
    lab.spawn("sh", "-c", '"$@" >>log', "sh", *command).ends(0)
    *lines, report = log.read_text().split("\n", 2)
    assert lines == ["earlier", "rank"] and json.loads(report)["exit_code"] == 0


def test_a_file_that_the_job_itself_has_written(lab):
    job = lab.ranks(1, "note('report.json', 'accuracy')").ends(0)
    beside = f"report.also-from-{socket.gethostname()}.json"
    assert lab.report == "accuracy" and exit_code(lab.path / beside) == 0 and beside in job.err


def test_nodes_that_are_given_one_path(lab):
    def ranks():
        reports = [json.loads(file.read_text()) for file in lab.path.glob("all*")]
        return sorted(rank["rank"] for report in reports for rank in report["ranks"])

    for size in 3, 2:
        all_end(Nodes(lab, size, "pass").start_all(size, "--report=all.json"), 0)
        assert ranks() == list(range(size)) and lab.has("all.json")


def test_reports_with_similar_names_stay(lab):
    for name in "eval.from-scratch.json", "eval.json":
        lab.launch("--report", name, *TRUE).ends(0)
    assert lab.has("eval.from-scratch.json")


def test_an_empty_file_stays_the_same_file(lab):
    with lab.write("log", "").open() as kept_open:
        lab.launch("--report", "log", *TRUE).ends(0)
        assert json.load(kept_open)["exit_code"] == 0


@pytest.mark.parametrize(
    "command", [("--report=out", *TRUE), ("check", "--junit=out", "--no-python")]
)
def test_tasks_of_one_slurm_step_that_do_not_overlap(lab, healthy, command):
    for step, task, files in (0, 0, 1), (0, 1, 2), (0, 1, 2), (1, 1, 1):
        env = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": step, "SLURM_PROCID": task}
        lab.launch(command[0], "--standalone", *command[1:], env=env).ends(0)
        assert len(list(lab.path.glob("out*"))) == files
    (ElementTree.parse if "check" in command else exit_code)(lab.path / "out")
