"""Finding a job among many records, and printing its files."""

import json
import os

from jobs import detach, jobs, records, run, show
from lab import ROOT, wait_until

OLD = json.loads((ROOT / "tests/system/records/schema-1.json").read_text())


def plant(lab, number, **fields):
    record = OLD | {"id": f"{number:08x}"} | fields
    (records(lab) / f"{record['id']}.json").write_text(json.dumps(record, indent=1))


def test_names_and_prefixes_are_found_together(lab):
    for number, name in enumerate(["one", "two", "three"], 1):
        plant(lab, number << 16, name=name)
    said = run(lab, 3, "wait", "two ", "0003", "00010000").err
    assert "3 jobs: 3 failed (00020000, 00030000, 00010000)" in said
    assert [job["name"] for job in jobs(lab, "three")] == ["three"]


def test_a_name_that_is_not_utf_8(lab):
    first, second = os.fsdecode(b"caf\xe9"), os.fsdecode(b"caf\xe8")
    ids = [detach(lab, "pass", f"--name={name}") for name in (first, second)]
    assert [show(lab, name)["id"] for name in (first, second)] == ids
    wait_until(lambda: not lab.processes())


def test_logs_prints_the_files_that_are_left(lab):
    files = [lab.write(name, f"from {name}\n") for name in ("out", "err")]
    plant(lab, 1, output=list(map(str, files)))
    files[0].unlink()
    job = run(lab, 0, "logs")
    assert job.out == "from err\n" and f"cannot print '{files[0]}'" in job.err
    files[1].unlink()
    assert f"cannot print '{files[1]}'" in run(lab, 1, "logs").err


def test_a_hosts_record_is_listed_only_if_that_of_its_job_does_not_tell_of_it(lab):
    live = {"state": "running", "ended": None, "exit_code": None, "cause": None}
    unreached = {"state": "unknown", "exit_code": 125, "name": "far"}
    unreached["cause"] = {"kind": "node", "message": "no connection\nreach it with ssh"}
    pairs = [(live, live), ({}, {}), ({}, live), (unreached, {}), (None, {})]
    for number, (whole, part) in enumerate(pairs):
        if whole is not None:
            plant(lab, number, **whole)
        plant(lab, 16 + number, name=None, part_of=f"{number:08x}", **part)
    assert sorted(int(job["id"], 16) for job in jobs(lab)) == [0, 1, 2, 3, 18, 19, 20]
    assert show(lab, "00000011")["id"] == "00000011"
    assert "reach it with ssh" in run(lab, 125, "wait", "far").err
    assert "may still run" in run(lab, 2, "rerun", "far").err
    assert "may still run" not in run(lab, 2, "rerun", "00000003").err
    assert "0 of the sweep's" in run(lab, 0, "rerun", "--failed", "far").err
