"""Saves what nvidia-smi and gpulaunch read of the GPUs, from which the stand-ins are corrected."""

import json
import re
import sys
import time
import unittest
from xml.etree import ElementTree

from machine import (
    ENV,
    OUT,
    STAND_INS,
    checked,
    checked_launch,
    next_message,
    our_readings,
    output_of,
    start_helper,
)

LOAD_TEST = 3  # PROBE_LOAD

# Our reading, and the same in `nvidia-smi -q -x`.
READINGS = {
    "uuid": "uuid",
    "name": "product_name",
    "bus_id": "pci/pci_bus_id",
    "minor": "minor_number",
    "memory_total": "fb_memory_usage/total",
    "memory_used": "fb_memory_usage/used",
    "memory_slack": "display_active",
    "load": "utilization/gpu_util",
    "persistence": "persistence_mode",
    "compute_mode": "compute_mode",
    "ecc_uncorrected": "ecc_errors/volatile/dram_uncorrectable",
    "remap_pending": "remapped_rows/remapped_row_pending",
    "remap_failed": "remapped_rows/remapped_row_failure",
    "retirement_pending": "retired_pages/pending_retirement",
    "recovery": "gpu_recovery_action",
    "fabric_state": "fabric/state",
    "fabric_error": "fabric/status",
    "pcie_max_generation": "pci/pci_gpu_link_info/pcie_gen/max_link_gen",
    "pcie_max_width": "pci/pci_gpu_link_info/link_widths/max_link_width",
    "pcie_port_generation": "pci/pci_gpu_link_info/pcie_gen/max_host_link_gen",
}
# The same for what the load test reads.
UNDER_LOAD = {
    "pcie_width": "pci/pci_gpu_link_info/link_widths/current_link_width",
    "pcie_generation": "pci/pci_gpu_link_info/pcie_gen/current_link_gen",
    "clock_mhz": "clocks/sm_clock",
    "celsius": "temperature/gpu_temp",
    "power_limit_mw": "gpu_power_readings/current_power_limit",
    "default_power_mw": "gpu_power_readings/default_power_limit",
}


def read_under_load(card):
    """Gives the result of a short load test, and nvidia-smi's view of the card meanwhile."""
    process, stream = start_helper("probe", ENV | {"CUDA_VISIBLE_DEVICES": card["uuid"]})
    request = {"depth": LOAD_TEST, "rank": 0, "ranks": 1, "device": 0, "uuid": card["uuid"]}
    request |= {"bytes": 256 << 20, "sustain": 5, "cudart": checked()["cudart"]}
    request["cublas"] = "" if STAND_INS else torchs_cublas()
    with process, stream:
        try:
            print(json.dumps(request), file=stream, flush=True)
            for _ in range(2):  # the free memory, and the start of the load
                message = next_message(stream)
                assert "offer" in message, message
                print(json.dumps(message), file=stream, flush=True)
            time.sleep(1)
            shown = ElementTree.fromstring(output_of("nvidia-smi", "-q", "-x")).findall("gpu")
            return next_message(stream), shown[card["index"]]
        finally:
            process.kill()


def torchs_cublas():
    loaded = "import torch; print(open('/proc/self/maps').read())"
    return re.search(r"/.*/libcublas\.so.*", output_of(sys.executable, "-c", loaded))[0]


class Readings(unittest.TestCase):
    def test_our_readings_are_nvidia_smis(self):
        views = [["-q"], ["nvlink", "--status"], ["topo", "-m"]]
        shown = "".join(output_of("nvidia-smi", *view) for view in views)
        (OUT / "readings.txt").write_text(shown)
        readings = our_readings()
        (OUT / "readings.json").write_text(json.dumps(readings, indent=2))
        cards = [gpu for gpu in readings["inventory"]["gpus"] if not gpu.get("is_slice")]
        theirs = ElementTree.fromstring(output_of("nvidia-smi", "-q", "-x")).findall("gpu")
        rows = [("GPU", "reading", "gpulaunch", "nvidia-smi")]
        for card, gpu in zip(cards, theirs, strict=True):
            rows += [
                (card["index"], name, card.get(name, "not read"), gpu.findtext(path, "not shown"))
                for name, path in READINGS.items()
            ]
        table = "".join("{!s:4}{:21}{!s:42}{}\n".format(*row) for row in rows)
        (OUT / "readings.txt").write_text(f"{table}\n{shown}")
        print("\n" + table)
        for card, gpu in zip(cards, theirs, strict=True):
            for name in ("uuid", "name"):
                self.assertEqual(card[name], gpu.findtext(READINGS[name]))

    def test_the_readings_under_load_are_nvidia_smis(self):
        card = next(
            gpu
            for gpu in our_readings()["inventory"]["gpus"]
            if gpu["index"] == checked()["gpus"][0]
        )
        message, theirs = read_under_load(card)
        self.assertIn("result", message)
        ours = message["result"]
        rows = [(name, ours.get(name), theirs.findtext(path)) for name, path in UNDER_LOAD.items()]
        table = "".join("under load: {:18}{!s:12}{}\n".format(*row) for row in rows)
        with (OUT / "readings.txt").open("a") as readings:
            print(f"{table}{ours['products']} products, {ours['tflops']:.1f} TFLOPS", file=readings)
        self.assertIsNone(ours["wrong"])
        for name, value, shown in rows[:2]:
            if value is not None and shown:
                self.assertEqual(str(value), shown.removesuffix("x"), name)

    def test_the_stages_of_the_check_are_timed(self):
        times = [line for line in checked_launch()[0].splitlines() if " took" in line]
        for stage in ("'inventory'", "'libraries'", "init", "verify", "the check took"):
            self.assertIn(stage, "".join(times))
