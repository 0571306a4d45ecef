"""No announcements: generators look at the log."""

import math
import time

from refit.pipeline.contracts.announcer import Announcer
from refit.pipeline.errors import ConfigError


class PollAnnounce(Announcer):
    """Needs no server. A waiting generator looks at the log every `interval_s`."""

    def __init__(self, interval_s: float = 0.1) -> None:
        self.interval_s = check_interval(interval_s, "interval_s")

    def wait(self, after: int, timeout_s: float) -> None:
        time.sleep(max(0.0, min(self.interval_s, timeout_s)))


def check_interval(value: float, key: str) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigError(f"announce.{key} is {value!r}; it must be a number of seconds above 0.")
    return value
