"""One seed's run: actors and faults at random, and now and then a demand for progress."""

import gc
import logging
import random
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import save_file

from tests.simulation import network
from tests.simulation.faults import Saboteur
from tests.simulation.generator import Generator
from tests.simulation.model import SEED, Part
from tests.simulation.patches import simulated
from tests.simulation.progress import Progress
from tests.simulation.scheduler import scheduler
from tests.simulation.server import Server
from tests.simulation.services import ControlPlane, Operator, RelayHost
from tests.simulation.trainer import Trainer
from tests.simulation.world import World

STEPS = 1000  # of one seed, at least
_DEMANDS = 4
_MEMORY = Path("/dev/shm")


class Counts(NamedTuple):
    steps: Counter  # actions and faults, by kind
    notes: Counter  # what came of them
    trace: int  # a hash of the steps, in order and with their times


@contextmanager
def simulation(verbose=False):
    """Gives a function that runs a seed and returns its `Counts`."""
    with tempfile.TemporaryDirectory(dir=_MEMORY if _MEMORY.is_dir() else None) as root, simulated():
        seeds = {mixed: _save_seed(Path(root, f"seed-{mixed}"), mixed) for mixed in (False, True)}

        def run(seed, steps=STEPS):
            with tempfile.TemporaryDirectory(dir=root) as folder:
                scheduler.reset(random.Random(seed))
                network.listening.clear()
                try:
                    _drive(world := World(Path(folder), seeds, verbose), steps)
                except BaseException as error:
                    error.add_note(f"To see it again: python -m tests.simulation {seed} --steps {steps} --verbose")
                    raise
                finally:
                    scheduler.end()
            counts = Counts(world.steps, world.notes, world.trace)
            del world
            scheduler.reset(None)
            network.listening.clear()
            gc.collect()
            gc.freeze()  # what is left was imported or cached, and need not be searched again
            return counts

        logging.disable(logging.NOTSET if verbose else logging.ERROR)
        gc.freeze()
        gc.disable()  # it would run finalizers at moments that the seed does not choose
        try:
            yield run
        finally:
            gc.enable()
            gc.unfreeze()
            logging.disable(logging.NOTSET)


def _save_seed(folder, mixed):
    folder.mkdir()
    save_file({own.name: own.tensor.clone() for own in Part(SEED, mixed).shards}, folder / "model.safetensors")
    return str(folder)


def _cast(world):
    yield from [ControlPlane(world, "control")] * world.has_control
    yield from (RelayHost(world, address) for address in world.relays)
    yield from (Trainer(world, f"trainer{number}") for number in range(scheduler.random.choice([1, 1, 2])))
    yield from (Generator(world, f"generator{number}") for number in range(3))
    yield Operator(world, "operator")
    yield from [Server(world, "server")] * world.has_server


def _drive(world, steps):
    for actor in _cast(world):
        actor.restart()
        actor.finish()
        world.actors.append(actor)
    saboteur = Saboteur(world, scheduler.random)
    for demand in range(1, _DEMANDS + 1):
        while world.steps.total() < steps * demand / _DEMANDS:
            _act(world, saboteur)
            scheduler.sleep(scheduler.random.expovariate(40))
        Progress(world, saboteur).demand()
    if scheduler.failure:
        raise scheduler.failure


def _act(world, saboteur):
    actions = saboteur.actions()
    if len(free := [actor for actor in world.actors if not (actor.gone or actor.busy)]) < 3:
        return scheduler.sleep(0.1)  # else faults would pile up on actors that are waiting one out
    for actor in free:
        if actor.broken:
            actions[actor.restart] = 0.3 if isinstance(actor, ControlPlane | RelayHost) else 2
        elif isinstance(actor, Server) and actor.unfollowed:
            actions[actor.restart_follower] = 2
        else:
            actions |= actor.actions()
    scheduler.random.choices(list(actions), list(actions.values()))[0]()
