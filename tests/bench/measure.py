"""Timing and reporting for the benchmarks."""

import itertools
import os
import statistics
import tempfile
import time
import weakref
from pathlib import Path

import tensord

CORES = len(os.sched_getaffinity(0))


def race(contenders, turns=5, turn_s=0.3, pause_s=0.2):
    """The median seconds per call of each function, by name.

    They take turns, so that a noisy stretch costs all of them alike, and pause in between, so that
    one's spinning threads do not slow the next.
    """
    times = {name: [] for name in contenders}
    for _, (name, call) in itertools.product(range(turns), contenders.items()):
        time.sleep(pause_s)
        call()
        marks = [time.perf_counter()]
        while marks[-1] - marks[0] < turn_s:
            call()
            marks.append(time.perf_counter())
        times[name] += [after - before for before, after in itertools.pairwise(marks)]
    return {name: statistics.median(each) for name, each in times.items()}


def table(header, rows):
    """Prints Markdown, a row as soon as it is known."""
    print("|", " | ".join(header), "|")
    print("|---" + "|--:" * (len(header) - 1) + "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()


def milliseconds(seconds):
    value = seconds * 1e3
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def tcp_server(*flags):
    """What it publishes is deleted with it."""
    scratch = tempfile.TemporaryDirectory()
    server = tensord.Server("--listen", "127.0.0.1:0", "--data-dir", scratch.name, *flags)
    weakref.finalize(server, scratch.cleanup)
    return server


def resident_bytes(process):
    pages = Path(f"/proc/{process.pid}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGE_SIZE")
