"""What the peer scripts share: their arguments, the clock, and the lines that the benchmark reads."""

import argparse
import ctypes
import json
import os
import statistics
import sys
import time
from collections.abc import Callable

Call = Callable[[], object]


def arguments(description: str | None) -> argparse.Namespace:
    """Parses the command line, and keeps freed memory mapped so that no peer is timed on page faults."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("device", help="cpu, cuda or cuda:N")
    parser.add_argument("names", nargs="+", help="the benchmark's rows")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(-4, 0)  # M_MMAP_MAX
        libc.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
    return parser.parse_args()


def report(name: str, peer: str, us: float) -> None:
    """Prints one measurement as a line of JSON."""
    print(json.dumps({"name": name, "peer": peer, "us": us}), flush=True)


def once(call: Call) -> float:
    """Microseconds of one call."""
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def median(call: Call) -> float:
    """The median microseconds of at least 25 calls and half a second, after three to warm up."""
    for _ in range(3):
        call()
    samples: list[float] = []
    while len(samples) < 25 or sum(samples) < 5e5:
        samples.append(once(call))
    return statistics.median(samples)
