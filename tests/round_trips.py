"""Counts the requests to a store that come one after another."""

import threading


def round_trips(faults, work, quiet_s=0.3) -> int:
    """Hold the calls of `work` until none has come for `quiet_s`, and then answer them all: that is one round trip.

    A machine that stalls for longer than `quiet_s` can only make the count higher.
    """
    lock, answered, arrivals = threading.Condition(), 0, 0

    def hold(call):
        nonlocal answered, arrivals
        with lock:
            trip, arrivals = answered + 1, arrivals + 1
            while answered < trip:
                seen = arrivals
                if not lock.wait(quiet_s) and arrivals == seen and answered < trip:
                    answered = trip
                    lock.notify_all()

    faults.on("*", "*", hold, times=None)
    try:
        work()
    finally:
        faults.heal()
    return answered
