"""Mutation testing of the digest, the proof, the commit and the undo: break each in small ways, and see a test fail.

    python -m tests.tools.mutation FOLDER              all four; what FOLDER already records is not run again
    python -m tests.tools.mutation FOLDER undo commit  some of them
    python -m tests.tools.mutation FOLDER --only TEXT  the mutants whose names have this text

`targets.toml` names the code and its tests. A mutant that survives needs a new test, or a reason in `equivalent.toml`.
The tests run once unchanged, and then in a fork of that process for each mutant. Tools that rewrite files cannot be
used: numba cannot compile through mutmut's wrappers, and cosmic-ray would import torch again for every mutant.
"""

import argparse
import gc
import itertools
import json
import mmap
import os
import resource
import signal
import sys
import time
import tomllib
from collections import Counter
from dataclasses import replace
from pathlib import Path

os.environ |= {"NUMBA_OPT": "0", "OMP_NUM_THREADS": "1"}  # a mutant kernel compiles in a part of the time

import pytest
from _pytest.runner import runtestprotocol
from numba.core.caching import Cache

from tests.tools.mutation.mutants import apply, mutants, places

HERE = Path(__file__).parent
TARGETS = tomllib.loads((HERE / "targets.toml").read_text())
GROUPS = tomllib.loads((HERE / "equivalent.toml").read_text())["equivalent"]
EQUIVALENT = {name for group in GROUPS for name in group["mutants"]}
ENDLESS_S = 8  # of processor time beyond thrice a test's own, which leaves room to compile a kernel
MOST_BYTES = 4 << 30  # so that no mutant takes the machine's memory
STUCK_S = 60  # on the clock, for one test


def mutants_of(area):
    code = TARGETS[area]["code"]
    chosen = {path: places(path) if names == "*" else names.split() for path, names in code.items()}
    return [mutant for path, names in chosen.items() for place in names for mutant in mutants(path, place)]


def passes(test):
    return all(report.passed for report in runtestprotocol(test, log=False))


class Runner:
    """A pytest plugin that takes over the loop over the tests of one area."""

    def __init__(self, area, waiting, record):
        self.paths, self.waiting, self.record = list(TARGETS[area]["code"]), waiting, record
        self.seconds, self.done = {}, False

    def pytest_runtestloop(self, session):
        assert session.items and not session.testsfailed, "the tests were not collected"
        for _ in range(2):  # the first time, kernels are loaded and graphs are composed
            for test in session.items:
                start = time.process_time()
                assert passes(test), f"{test.nodeid} fails with no mutant"
                self.seconds[test] = time.process_time() - start
        print(f"{len(self.waiting)} mutants; {len(self.seconds)} tests of {sum(self.seconds.values()):.1f} s")
        tests = sorted(self.seconds, key=self.seconds.get)
        gc.freeze()
        assert self.trial(None, tests) == ("survived", None), "the tests fail in a fork with no mutant"
        for (path, place), own in itertools.groupby(self.waiting, lambda mutant: (mutant.path, mutant.place)):
            outcomes = []
            for mutant in own:
                outcomes.append((mutant, *self.trial(mutant, tests)))
                if killer := outcomes[-1][2]:  # it is likely to kill the next one too
                    tests.insert(0, tests.pop(tests.index(killer)))
            if None not in (killers := dict.fromkeys(killer for _, _, killer in outcomes)):
                unchanged = replace(mutant, statement=places(path)[place])
                assert self.trial(unchanged, list(killers))[1] is None, f"{place} fails when put in unchanged"
            for mutant, outcome, killer in outcomes:
                self.record(mutant, outcome, killer and killer.nodeid)
        self.done = True
        return True

    def trial(self, mutant, tests):
        """What became of a mutant, and in which test."""
        running = memoryview(mmap.mmap(-1, 4)).cast("i")
        if not (child := os.fork()):
            status = 1
            try:
                for stream in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(STUCK_S)
                signal.setitimer(signal.ITIMER_PROF, ENDLESS_S)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
                if mutant:
                    apply(mutant, self.paths)
                for running[0], test in enumerate(tests):
                    signal.setitimer(signal.ITIMER_PROF, 3 * self.seconds[test] + ENDLESS_S)
                    signal.alarm(STUCK_S)
                    if not passes(test):
                        break
                else:
                    status = 0
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        outcome = {0: "survived", 1: "failed", -signal.SIGPROF: "hung", -signal.SIGALRM: "hung"}.get(status, "crashed")
        return outcome, tests[running[0]] if status else None


def run(area, log, only):
    """Gives whether every survivor is known to be equivalent, and every mutant that is called so survived."""
    outcomes = {row["key"]: row["outcome"] for row in map(json.loads, log.read_text().splitlines())}
    chosen = [mutant for mutant in mutants_of(area) if only in mutant.name]

    def settled(mutant):
        return mutant.key in outcomes and (outcomes[mutant.key] == "survived") == (mutant.name in EQUIVALENT)

    def record(mutant, outcome, test):
        outcomes[mutant.key] = outcome
        with log.open("a") as file:
            print(json.dumps({"key": mutant.key, "name": mutant.name, "outcome": outcome, "test": test}), file=file)
        if not settled(mutant):
            print(f"{mutant.path}:{mutant.line} {outcome}: {json.dumps(mutant.name)}", flush=True)

    if waiting := [mutant for mutant in chosen if not settled(mutant)]:
        options = "-qq -s --tb=native --timeout=0 -p no:faulthandler -p no:cacheprovider"
        options += " -o tmp_path_retention_policy=failed"
        pytest.main([*options.split(), *TARGETS[area]["tests"]], [runner := Runner(area, waiting, record)])
        assert runner.done, "the run did not end"
    counts = Counter(
        outcomes[m.key] if outcomes[m.key] != "survived" or not settled(m) else "equivalent" for m in chosen
    )
    kinds = ("failed", "crashed", "hung", "equivalent", "survived")
    print(f"{area}: {len(chosen)} mutants: " + ", ".join(f"{counts[kind]} {kind}" for kind in kinds), flush=True)
    return all(map(settled, chosen))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("areas", nargs="*", default=list(TARGETS))
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    (log := arguments.folder / "outcomes.jsonl").touch()
    Cache.save_overload = lambda *_: None  # no mutant, and no kernel that is not optimised, may reach numba's cache
    good = [run(area, log, arguments.only) for area in arguments.areas]
    gone = EQUIVALENT - {mutant.name for area in TARGETS for mutant in mutants_of(area)}
    for name in sorted(gone):
        print(f"equivalent.toml lists a mutant that no longer exists: {name}")
    return bool(gone) or not all(good)


if __name__ == "__main__":
    sys.exit(main())
