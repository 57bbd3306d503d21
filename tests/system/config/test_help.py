"""--help, `help COMMAND`, --help-all, and the pages that are made from the same table."""

import re
import subprocess

import pytest
from lab import GPULAUNCH, ROOT

COMMANDS = [
    "run",
    "check",
    "exec",
    "ps",
    "show",
    "logs",
    "stacks",
    "stop",
    "wait",
    "rerun",
    "clean",
    "help",
]
MANUAL = ROOT / "build/sanitized/manual"


def options_in(text):
    return re.findall(r"^  ((?:-\w, )?--[\w-]+(?:\[=\S+| [A-Z]\S*)?)", text, re.MULTILINE)


@pytest.mark.parametrize("word", ["--help", "-h", "help"])
def test_help_fits_one_screen(lab, word):
    lines = lab.launch(word).ends(0).out.splitlines()
    assert len(lines) < 24 and max(map(len, lines)) < 80
    assert "gpulaunch --gpus 1,2,3" in lines[2] and "--help-all" in lines[-1]
    assert [line.split()[0] for line in lines[-11:-1]] == COMMANDS[1:-1]


def test_help_all_has_the_options_of_every_command(lab):
    texts = [lab.launch("help", command).ends(0).out for command in COMMANDS]
    everything = lab.launch("--help-all").ends(0).out
    assert set(options_in(everything)) == {one for text in texts for one in options_in(text)}
    assert len(options_in(everything)) > 70
    assert max(len(line) for text in [everything, *texts] for line in text.splitlines()) < 80


def test_a_commands_help_leaves_out_what_other_commands_do(lab):
    assert "stop" not in lab.launch("help", "ps").ends(0).out
    assert "With stop" in lab.launch("help", "stop").ends(0).out


def test_version(lab):
    assert lab.launch("--version").ends(0).out.startswith("gpulaunch 0.")


def test_help_for_a_word_that_is_no_command(lab):
    assert "Usage: gpulaunch stop" in lab.launch("help", "kill").ends(0).out
    assert "there is no command 'train.py'" in lab.launch("help", "train.py").ends(2).err


@pytest.mark.parametrize(("name", "code"), [("help", 0), ("show", 2), ("wait", 0), ("rerun", 2)])
def test_a_command_wins_over_a_file_of_its_name(lab, name, code):
    lab.script("note('ran')", name)
    lab.launch(name).ends(code)
    assert not lab.has("ran")
    lab.launch(f"./{name}").ends(0)
    assert lab.has("ran")


def test_the_reference_has_the_table_of_options():
    page = (ROOT / "docs/reference.md").read_text()
    made = subprocess.check_output([MANUAL, "markdown"], input=page, text=True)
    assert "| `--gpus LIST` |" in made
    assert made == page, "run .ci/lint --fix"


@pytest.mark.needs("groff")
def test_the_man_page_has_every_option(lab):
    groff = ["groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=500n"]
    shown = lab.spawn(*groff, ROOT / "build/sanitized/gpulaunch.1").ends(0)
    options = options_in(lab.spawn(GPULAUNCH, "--help-all").ends(0).out)
    assert shown.err == "" and "-m, --module" in options
    entries = [line.strip() + " " for line in shown.out.splitlines()]
    assert [o for o in options if not any(entry.startswith(o + " ") for entry in entries)] == []
