"""A job under an interactive shell, on a pseudo-terminal."""

import fcntl
import os
import re
import select
import signal
import struct
import termios

import pytest
from lab import GPULAUNCH, default_signals, state, wait_until


class Terminal:
    def __init__(self, lab):
        self.fd, theirs = os.openpty()
        self.unread = ""

        def take_terminal():
            default_signals()
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        env = {"PS1": "ready> ", "TERM": "dumb", "GL": GPULAUNCH}
        lab.spawn(
            "bash",
            "--norc",
            "--noediting",
            "-i",
            env=env,
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            preexec_fn=take_terminal,
        )
        os.close(theirs)
        self.shows("ready> ")

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def shows(self, pattern):
        def found():
            if select.select([self.fd], [], [], 0)[0]:
                self.unread += os.read(self.fd, 65536).decode(errors="replace")
            return re.search(pattern, self.unread)

        match = wait_until(found, pattern)
        self.unread = self.unread[match.end() :]

    def exit_code_is(self, code):
        self.shows("ready> ")
        self.type("echo code=$?\n")
        self.shows(f"code={code}\r")


@pytest.fixture
def terminal(lab):
    terminal = Terminal(lab)
    yield terminal
    if terminal.fd >= 0:
        os.close(terminal.fd)


@pytest.mark.parametrize("options", ["", "--tee 3"])
def test_breakpoint_on_the_rank_that_has_stdin(lab, terminal, options):
    lab.script("breakpoint() if RANK else note('other', sys.stdin.read() or 'nothing')\npass")
    terminal.type(f"$GL --nproc-per-node 2 --stdin-rank 1 {options} train.py\n")
    terminal.shows(r"\(Pdb\) ")
    terminal.type("p RANK + 41\n")
    terminal.shows(r"42\r")
    terminal.type("continue\n")
    terminal.exit_code_is(0)
    assert lab.read("other") == "nothing"


def test_ctrl_c_reaches_each_rank_once(lab, terminal):
    lab.script(
        "got = []\nsignal.signal(2, lambda *_: got.append(1))\nnote(f'rank{RANK}'); wait_for('go'); note(f'got{RANK}', got)"
    )
    terminal.type("$GL --nproc-per-node 2 train.py\n")
    lab.rank_pids(2)
    terminal.type("\x03")
    terminal.shows("waiting up to")
    lab.tell("go")
    terminal.exit_code_is(130)
    assert lab.read("got0") == lab.read("got1") == [1]


def test_ctrl_z_inside_pdb_gives_the_shell_its_input_and_fg_resumes(lab, terminal):
    lab.script("fork('daemon', daemon=True); note('rank0'); breakpoint()\npass")
    terminal.type("$GL --linger 0 train.py\n")
    terminal.shows(r"\(Pdb\) ")
    pids = [lab.read("rank0"), lab.read("daemon")]
    terminal.type("\x1a")
    terminal.shows("Stopped")
    wait_until(lambda: [state(pid) for pid in pids] == ["T", "T"])
    terminal.type("echo $((6 * 7))\n")
    terminal.shows("42\r\nready> ")
    terminal.type("fg\n")
    wait_until(lambda: "T" not in [state(pid) for pid in pids])
    terminal.type("continue\n")
    terminal.exit_code_is(0)


def test_killing_a_suspended_job(lab, terminal):
    lab.script("idle()")
    terminal.type("$GL train.py\n")
    (rank,) = lab.rank_pids(1)
    terminal.type("\x1a")
    terminal.shows("Stopped")
    terminal.type("kill -9 %+\n")
    wait_until(lambda: not state(rank) and len(lab.processes()) == 1)


def test_colours_and_window_size(lab, terminal):
    lab.script("""
        signal.signal(signal.SIGWINCH, lambda *_: sys.exit(print("columns", os.get_terminal_size().columns)))
        print("\\x1b[31mred" if all(map(os.isatty, (0, 1, 2))) else "plain")
        forever()
    """)
    terminal.type("$GL train.py\n")
    terminal.shows(r"\x1b\[31mred")
    fcntl.ioctl(terminal.fd, termios.TIOCSWINSZ, struct.pack("4H", 40, 123, 0, 0))
    terminal.shows("columns 123")
    terminal.exit_code_is(0)


def test_closing_the_terminal_ends_the_job(lab, terminal):
    lab.script(
        "signal.signal(signal.SIGHUP, lambda number, _: sys.exit(note('got', number))); idle()"
    )
    terminal.type("$GL train.py\n")
    lab.rank_pids(1)
    os.close(terminal.fd)
    terminal.fd = -1
    wait_until(lambda: not lab.processes())
    assert lab.read("got") == signal.SIGHUP


@pytest.mark.parametrize("options", ["", "--tee 3"])
def test_the_modes_that_a_killed_rank_has_set_are_undone(lab, terminal, options):
    before = termios.tcgetattr(terminal.fd)
    lab.script("import tty; tty.setcbreak(0); idle()")
    terminal.type(f"$GL {options} train.py\n")
    (rank,) = lab.rank_pids(1)
    assert termios.tcgetattr(terminal.fd) != before
    lab.kill(rank)
    terminal.exit_code_is(137)
    assert termios.tcgetattr(terminal.fd) == before


def test_a_job_in_the_background_leaves_the_modes_alone(lab, terminal):
    lab.script("note('rank0'); wait_for('go')")
    terminal.type("$GL train.py </dev/null &\n")
    lab.rank_pids(1)
    terminal.type("stty -echo; touch go; wait; echo waited\n")
    terminal.shows(r"\nwaited")
    assert not termios.tcgetattr(terminal.fd)[3] & termios.ECHO


def start_shell(terminal, options=""):
    terminal.type(f"PS1='in''ner> ' $GL exec {options} bash --norc\n")
    terminal.shows("inner> ")


def test_a_shell_under_exec_has_the_terminal_until_it_exits(lab, terminal):
    before = termios.tcgetattr(terminal.fd)
    start_shell(terminal, "--shutdown-timeout 0")
    terminal.type(f"python3 {lab.script('idle()')}\n")
    (child,) = lab.rank_pids(1)
    terminal.type("\x1a")
    terminal.shows("Stopped.*train.py")
    terminal.type("fg\n")
    wait_until(lambda: state(child) != "T")
    terminal.type("\x03")
    terminal.shows("KeyboardInterrupt(.|\n)*inner> ")
    fcntl.ioctl(terminal.fd, termios.TIOCSWINSZ, struct.pack("4H", 40, 123, 0, 0))
    terminal.type("until stty size </dev/tty | grep 123; do :; done; seq 20000; exit 7\n")
    terminal.shows("40 123\r")
    terminal.shows("\n20000\r")
    terminal.exit_code_is(7)
    assert termios.tcgetattr(terminal.fd) == before


@pytest.mark.parametrize("command", ["python3 train.py", "exec python3 train.py"])
def test_the_jobs_of_a_shell_get_the_stop_signal(lab, terminal, command):
    start_shell(terminal, "--shutdown-timeout 1h")
    lab.script("signal.signal(signal.SIGTERM, lambda *_: sys.exit(note('saved'))); idle()")
    terminal.type(f"{command}\n")
    lab.rank_pids(1)
    lab.launch("stop").ends(0, alone=False)
    terminal.exit_code_is(143)
    assert lab.has("saved")


def test_a_shell_whose_output_goes_through_a_pipe(terminal):
    terminal.type("PS1='in''ner> ' $GL exec bash --norc | cat\n")
    terminal.shows("inner> ")
    terminal.type("seq 41 42; read\n")
    terminal.shows("41\r\n42\r\n")
    terminal.type("\nexit\n")
    terminal.exit_code_is(0)


def test_ctrl_c_at_pythons_prompt_does_not_end_the_job(terminal):
    terminal.type("$GL exec --shutdown-timeout 0 python3 -q\n")
    terminal.shows(">>> ")
    terminal.type("import time; print(6 * 7); time.sleep(999)\n")
    terminal.shows("42\r")
    terminal.type("\x03")
    terminal.shows("KeyboardInterrupt(.|\n)*>>> ")
    terminal.type("exit(3)\n")
    terminal.exit_code_is(3)


def test_ctrl_c_ends_the_wait_for_a_shells_gpus(terminal, lab, node):
    node.gpu(0, used=1 << 30)
    variables = " ".join(f"{name}={value}" for name, value in node.env.items())
    terminal.type(f"{variables} $GL exec --gpus 0 --wait bash\n")
    terminal.shows("waiting")
    terminal.type("\x03")
    terminal.exit_code_is(130)


def test_ctrl_c_still_stops_a_shell_script(lab, terminal):
    terminal.type(f"$GL exec bash -c 'python3 {lab.script('idle()')}; :'\n")
    lab.rank_pids(1)
    terminal.type("\x03")
    terminal.shows("stopped by SIGINT")
    terminal.exit_code_is(130)


def test_closing_the_terminal_ends_a_shell_under_exec(lab, terminal):
    start_shell(terminal)
    # bash notices no SIGHUP that comes between its prompt and its next read.
    wait_until(lambda: {state(pid) for pid in lab.processes()} == {"S"})
    os.close(terminal.fd)
    terminal.fd = -1
    wait_until(lambda: not lab.processes())


@pytest.mark.parametrize(
    ("before", "after", "is_marked"),
    [
        ("TERM=xterm", "", True),
        ("TERM=xterm NO_COLOR=1", "", False),
        ("", "", False),
        ("TERM=xterm", "|& cat", False),
    ],
)
def test_only_a_terminal_gets_bold_and_colour(lab, terminal, before, after, is_marked):
    terminal.type(f"{before} $GL --no-python false {after}\n")
    red, bold, plain = (rf"\x1b\[{code}m" * is_marked for code in ("1;31", "1", ""))
    terminal.shows(f"\n{red}gpulaunch:{plain} {bold}rank 0 .* exited with code 1{plain}\r")


def test_a_wait_draws_one_line_again_but_not_in_the_background(lab, terminal):
    lab.launch("--detach", "--name=slow", lab.script("wait_for('go')")).ends(0, alone=False)
    terminal.type("export TERM=xterm; $GL wait slow &\n")
    terminal.shows(r"gpulaunch:\x1b\[m waiting for job .*\r\n")
    terminal.type("$GL wait slow; wait\n")
    terminal.shows(r"\r\x1b\[Kgpulaunch: \[\d+ s\] waiting for job")
    lab.tell("go")
    terminal.shows(r"\r\x1b\[K")
    terminal.exit_code_is(0)
