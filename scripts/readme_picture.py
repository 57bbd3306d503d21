#!/usr/bin/env python3
"""Draws the README's picture: one bug under torchrun and under gpulaunch, side by side.

    tests/isolated PYTHON scripts/readme_picture.py build/release/gpulaunch >docs/failure.svg

PYTHON is one that has torch. Both launchers run the same script once, in terminals of one size, and
the picture shows the last screen of each. Only the host's name and the folders are replaced.
"""

import argparse
import contextlib
import fcntl
import html
import itertools
import os
import pty
import re
import socket
import struct
import subprocess
import sys
import tempfile
import termios
from pathlib import Path
from typing import NamedTuple

ARGUMENTS = ["--nproc-per-node", "2", "train.py"]
SCRIPT = """\
import torch
import torch.distributed as dist
import torch.nn.functional as F

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
dataset = torch.utils.data.TensorDataset(torch.randn(640, 8), torch.arange(640) % 10)
dataset.tensors[1][403] = 10  # one label is out of range
sampler = torch.utils.data.DistributedSampler(dataset, shuffle=False)
for images, labels in torch.utils.data.DataLoader(dataset, batch_size=8, sampler=sampler):
    loss = F.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""

COLUMNS, ROWS = 72, 25
CELL_WIDTH, CELL_HEIGHT, MARGIN, TITLE_HEIGHT = 7.2, 15, 10, 30
PANE_WIDTH = round(COLUMNS * CELL_WIDTH) + 2 * MARGIN
PANE_HEIGHT = TITLE_HEIGHT + (ROWS + 1) * CELL_HEIGHT + 2 * MARGIN
# Each pane has its own background and border, so the page around it may be light or dark.
BACKGROUND, BORDER, TEXT, NOTE = "#161b22", "#6e7681", "#d0d7de", "#9198a1"
COLOURS = {31: "#ff7b72", 32: "#56d364", 33: "#e3b341", 35: "#d2a8ff"}


class Style(NamedTuple):
    colour: str = TEXT
    bold: bool = False


Row = list[tuple[str, Style]]


def run_in_terminal(launcher: Path) -> str:
    reader, writer = pty.openpty()
    fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        env = {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin", "HOME": folder, "TERM": "xterm"}
        with subprocess.Popen(
            [launcher, *ARGUMENTS], cwd=folder, env=env, stdin=writer, stdout=writer, stderr=writer
        ):
            os.close(writer)
            output = b""
            with contextlib.suppress(OSError):  # EIO is a terminal's end of file
                while data := os.read(reader, 65536):
                    output += data
    os.close(reader)
    text = output.decode().replace(folder, "/work")
    for prefix in (os.path.realpath(sys.prefix), sys.prefix):
        text = text.replace(prefix, "/venv")
    return re.sub(rf"\b{re.escape(socket.gethostname())}\b", "node1", text)


def restyle(style: Style, parameters: str) -> Style:
    for code in (int(word or 0) for word in parameters.split(";")):
        if code == 0:
            style = Style()
        elif code == 1:
            style = style._replace(bold=True)
        else:
            style = style._replace(colour=COLOURS.get(code, TEXT))
    return style


def screen_rows(output: str) -> list[Row]:
    """Wraps the lines as a terminal does. Of a line that was redrawn, the last form stays."""
    rows: list[Row] = []
    style = Style()
    for line in output.rstrip().split("\r\n"):
        cells: Row = []
        for parameters, command, character in re.findall(r"\x1b\[([\d;?]*)(\w)|(.)", line):
            if command == "m":
                style = restyle(style, parameters)
            elif character == "\r":
                cells = []
            elif character:
                cells.append((character, style))
        rows += [cells[at : at + COLUMNS] for at in range(0, max(len(cells), 1), COLUMNS)]
    return rows


def draw_row(row: Row, y: int) -> str:
    spans = ""
    for style, cells in itertools.groupby(row, key=lambda cell: cell[1]):
        text = html.escape("".join(character for character, _ in cells), quote=False)
        weight = ' font-weight="bold"' if style.bold else ""
        spans += f'<tspan fill="{style.colour}"{weight}>{text}</tspan>'
    # With textLength, a row fits its pane in any reader's monospace font.
    length = len(row) * CELL_WIDTH
    return (
        f'<text x="{MARGIN}" y="{y}" textLength="{length:.1f}" xml:space="preserve">{spans}</text>'
    )


def in_style(text: str, style: Style) -> Row:
    return [(character, style) for character in text]


def draw_pane(launcher: Path, x: int) -> str:
    rows = screen_rows(run_in_terminal(launcher))
    title = in_style(f"$ {launcher.name} {' '.join(ARGUMENTS)}", Style("#ffffff", bold=True))
    if len(rows) > ROWS:
        note = f"[{len(rows) - ROWS} earlier lines, with the ranks' own tracebacks]"
        rows = [in_style(note, Style(NOTE)), *rows[-ROWS:]]
    parts = [
        f'<g transform="translate({x + 0.5} 0.5)">',
        f'<rect width="{PANE_WIDTH}" height="{PANE_HEIGHT}" rx="6" fill="{BACKGROUND}" stroke="{BORDER}"/>',
        f'<path d="M0 {TITLE_HEIGHT}h{PANE_WIDTH}" stroke="{BORDER}"/>',
        draw_row(title, TITLE_HEIGHT - MARGIN),
    ]
    for number, row in enumerate(rows, start=1):
        if row:
            parts.append(draw_row(row, TITLE_HEIGHT + MARGIN // 2 + number * CELL_HEIGHT))
    return "\n".join([*parts, "</g>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpulaunch", type=Path)
    gpulaunch = parser.parse_args().gpulaunch.resolve()
    size = f"{2 * PANE_WIDTH + MARGIN + 1} {PANE_HEIGHT + 1}"
    font = 'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="12"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size}" {font}>')
    print(draw_pane(Path(sys.prefix, "bin/torchrun"), 0))
    print(draw_pane(gpulaunch, PANE_WIDTH + MARGIN))
    print("</svg>")


if __name__ == "__main__":
    main()
