"""The commands that the manual shows, for the tests that run them as written."""

import re
import textwrap

from lab import ROOT

DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", *DOCS]
COMMAND = r"\(?(?:gpulaunch|srun|pip|cmake|source|touch|umask|man|for \w+ in .*; do) .*|(?:samples|tests|packaging)/\S+.*"


def commands_of(page, start):
    """The indented ones that begin so, without PLACEHOLDERS."""
    found = re.findall(rf"(?m)^    (?:\$ )?({COMMAND})$", page.read_text())
    lines = [re.sub(r"\s+#.*", "", line) for line in found]
    return [
        line
        for line in lines
        if line.startswith(start) and not re.search(r"\[[A-Z-]|\bARGS\b", line)
    ]


def commands(start):
    found = [line for page in PAGES for line in commands_of(page, start)]
    assert found, start
    return list(dict.fromkeys(found))


def output_of(line):
    """What the first page that shows this command's output has below it."""
    text = "\n".join(page.read_text() for page in PAGES)
    block = re.search(rf"(?m)^    \$ {re.escape(line)}\n((?:    [^$].*\n|\n)+)", text)[1]
    return textwrap.dedent(block).strip()
