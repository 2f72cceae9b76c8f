"""A million small calls, with the resident memory after each tenth. Linux only."""

import itertools
import os
import sys
from pathlib import Path

from benchmarks.calls import dense_call, lstm_call

_CALLS = 1_000_000
_MOST_GROWTH_MB = 5


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def main() -> None:
    # Some of these stay on the calling thread, and some wake helpers and use oneDNN.
    calls = [
        dense_call(1, 64, 64),
        dense_call(32, 256, 512),
        lstm_call(1, 1, 32),
        lstm_call(4, 8, 64),
    ]
    stream, sizes = itertools.cycle(calls), []
    for tenth in range(1, 11):
        for call in itertools.islice(stream, _CALLS // 10):
            call()
        sizes.append(resident_megabytes())
        print(f"{tenth * _CALLS // 10:>9,} calls: {sizes[-1]:.1f} MB", flush=True)
    if sizes[-1] - sizes[0] > _MOST_GROWTH_MB:
        sys.exit(f"Memory grew by {sizes[-1] - sizes[0]:.1f} MB.")


if __name__ == "__main__":
    main()
