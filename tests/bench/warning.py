"""How soon a deadlock is reported with default options, and whether healthy jobs are left alone."""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from blaming import AT_ONCE, culprit, trials
from measure import ROOT, benchmark, row

ALARM = "no rank has made progress"


def seconds_to_alarm(trial):
    launchers = trial.launch(*trial.script(timeout=600))
    output, fault = trial.folder / "output", trial.folder / "fault"

    def waited():
        return time.time() - float(fault.read_text() or "inf") if fault.exists() else 0

    while ALARM not in output.read_text() and waited() < 40 and launchers[0].poll() is None:
        time.sleep(0.05)
    seconds = waited() if ALARM in output.read_text() else float("inf")
    for launcher in launchers:
        launcher.terminate()
    for launcher in launchers:
        launcher.wait()
    if seconds > 15:
        print(trial, seconds, output.read_text()[-2000:], sep="\n", file=sys.stderr)
    return seconds


@benchmark
def deadlocks():
    with ThreadPoolExecutor(AT_ONCE) as pool:
        times = list(pool.map(seconds_to_alarm, trials(culprit.DEADLOCKS, 48)))
    in_time = sum(seconds <= 15 for seconds in times)
    row("Deadlocks reported within 15 s", f"{in_time} of {len(times)}", "torchrun: at the timeout")
    row("The median and the longest time", f"{statistics.median(times):.1f} s, {max(times):.1f} s")


def raises_alarm(trial):
    launchers = trial.launch(ROOT / "tests/system/programs/healthy.py", *trial.script()[1:4])
    codes = [launcher.wait() for launcher in launchers]
    output = (trial.folder / "output").read_text()
    assert not any(codes), output
    if ALARM in output:
        print(trial, output, sep="\n", file=sys.stderr)
    return ALARM in output


@benchmark
def healthy():
    from healthy import PAUSES

    with ThreadPoolExecutor(2 * AT_ONCE) as pool:
        alarms = list(pool.map(raises_alarm, trials(PAUSES, 50)))
    row("Healthy jobs with a pause of 18 s that raised an alarm", f"{sum(alarms)} of {len(alarms)}")
