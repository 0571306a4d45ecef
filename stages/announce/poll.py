"""No announcements: generators look at the log."""

import math
import time

from refit.pipeline.announcer import Announcer
from refit.pipeline.errors import ConfigError


class PollAnnounce(Announcer):
    """Needs no server. A waiting generator looks at the log every `interval_s`."""

    def __init__(self, interval_s: float = 0.1) -> None:
        if not isinstance(interval_s, int | float) or not 0 < interval_s < math.inf:
            raise ConfigError(f"announce.interval_s is {interval_s!r}; it must be a number of seconds above 0.")
        self.interval_s = interval_s

    def wait(self, after: int, timeout_s: float) -> None:
        time.sleep(max(0.0, min(self.interval_s, timeout_s)))
