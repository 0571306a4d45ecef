"""Run the simulation for a range of seeds. The same seed always gives the same run.

The real trainers, generators, followers, control plane, relays and caches run on a simulated clock, network and store.
Whoever reports a version must always hold its exact bits. When the faults stop, all must reach the current version, and
milestones must be readable.

python -m tests.simulation 0 1000        seeds 0 to 999, which is over a million steps and takes half an hour
python -m tests.simulation 17 --verbose  one seed, with every step and the product's log
"""

import argparse
import logging
import os
import signal
import sys
import time
import traceback
from collections import Counter

from tests.simulation.run import STEPS, simulation


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int, nargs="?")
    parser.add_argument("--steps", type=int, default=STEPS, help="of each seed, at least")
    parser.add_argument("--verbose", action="store_true")
    given, stopping = parser.parse_args(), []
    logging.basicConfig(stream=sys.stdout, format="              log: %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))  # the seed under way ends first
    if hasattr(os, "sched_setaffinity"):  # tasks take turns, and a turn passes much faster within one core
        os.sched_setaffinity(0, [sorted(cores := os.sched_getaffinity(0))[os.getpid() % len(cores)]])
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # a thread that wakes must wait for the GIL anyway
    steps, notes, failed, start = Counter(), Counter(), [], time.process_time()
    with simulation(given.verbose) as run:
        for seed in range(given.first, given.stop or given.first + 1):
            try:
                counts = run(seed, given.steps)
            except Exception:
                failed.append(seed)
                print(f"Seed {seed} FAILED: {traceback.format_exc(-1 if given.stop else None)}", flush=True)
            else:
                steps, notes = steps + counts.steps, notes + counts.notes
                seconds = time.process_time() - start
                print(f"Seed {seed} passed: {steps.total():,} steps so far, in {seconds:.1f} s of CPU", flush=True)
            if stopping:
                break
    for title, kinds in (("Steps", steps), ("Outcomes, which are not steps", notes)):
        print(f"{title}:", *(f"{count:10,} {kind}" for kind, count in sorted(kinds.items())), sep="\n")
    print(f"Seeds {given.first} to {seed}: {steps.total():,} steps passed. Failed seeds: {failed or 'none'}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
