"""Turns pytest's results for each release into a table, and exits 1 unless every test passed."""

import sys
from pathlib import Path
from xml.etree import ElementTree

COLUMNS = {
    "test_the_main_command_checks_and_trains": "Trains",
    "test_a_restart": "Restarts",
    "test_a_failing_rank_is_blamed": "Names the failed rank",
    "test_a_hang_is_reported": "Reports a hang",
    "test_nccl_timeout_applies": "`--nccl-timeout`",
    "test_the_all_reduce_through_pytorch": "Check through PyTorch",
    "test_a_rank_that_has_not_come_is_named": "Names a late rank",
    "test_pytorchs_own_store": "`--store torch`",
    "test_our_store_answers_as_pytorchs_does": "Our store",
}


def outcome(case):
    if case is None:
        return "not run"
    if (skipped := case.find("skipped")) is not None:
        return "not used" if "does not serve" in skipped.get("message") else "not run"
    return "FAILED" if case.find("failure") is not None or case.find("error") is not None else "yes"


def row(file, release):
    if not file.exists():
        return [release, "not installed", *["not run"] * len(COLUMNS)]
    results = ElementTree.parse(file)
    build = [results.find(f".//property[@name='{name}']") for name in ("torch", "python")]
    cells = ["unknown" if found is None else found.get("value") for found in build]
    return cells + [outcome(results.find(f".//testcase[@name='{name}']")) for name in COLUMNS]


rows = [row(Path(sys.argv[1], f"{release}.xml"), release) for release in sys.argv[2:]]
print("| torch | Python |", " | ".join(COLUMNS.values()), "|")
print("|---" * (len(COLUMNS) + 2) + "|")
for cells in rows:
    print("|", " | ".join(cells), "|")
sys.exit(any(cell not in ("yes", "not used") for cells in rows for cell in cells[2:]))
