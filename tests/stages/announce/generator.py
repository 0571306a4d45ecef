"""A generator that follows a history until it is killed, for tests that freeze or kill it."""

import sys

import refit
from tests.stages.foreign.writers import model

with refit.subscriber(model(), *sys.argv[1:]) as subscriber:
    while subscriber.wait():
        subscriber.sync()
