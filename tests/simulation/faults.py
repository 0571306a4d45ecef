"""Faults that strike from outside a call. Those in the middle of one are in `storage.Line` and the engines."""

import math
import os
import shutil

from refit.pipeline.history import keys
from tests.simulation.generator import Generator
from tests.simulation.services import ControlPlane, RelayHost
from tests.simulation.world import TIMEOUT_S


class Saboteur:
    def __init__(self, world, random):
        self._world, self._random, self._truth = world, random, world.truth
        self._damage = random.choice([0, 0.1, 0.4])  # with none, more errors have no excuse
        self._log = random.random() < 0.3

    def actions(self):
        caches = 0.4 * bool(self._world.has_cache or self._world.relays)
        return {self.kill: 0.15, self.freeze: 0.15, self.retire: 0.02, self.damage: self._damage, self.spoil: caches}

    def _victim(self, *kinds):
        living = [own for own in self._world.actors if not (own.broken or own.gone) and isinstance(own, kinds)]
        return self._random.choice(living) if living else None

    def kill(self):
        if victim := self._victim(object):
            victim.kill(self._random.choice(victim.processes))
            self._world.step(f"fault: {victim.role} killed", victim.name)

    def freeze(self):
        if victim := self._victim(object):
            victim.freeze(seconds := self._random.choice([0.5, 0.5, 0.5, 2, 2, 2.5 * TIMEOUT_S]))
            self._world.step(f"fault: {victim.role} frozen", victim.name, seconds)

    def retire(self):
        """For good. A service may also stay frozen, and so never refuse a call. The first generator is spared."""
        victim = self._victim(ControlPlane, RelayHost, Generator)
        if victim and victim.name != "generator0":
            victim.gone, silent = True, not isinstance(victim, Generator) and self._random.random() < 0.3
            victim.freeze(math.inf) if silent else victim.kill()
            self._world.step(f"permanent fault: {victim.role} {'frozen' if silent else 'dead'}", victim.name)

    def damage(self):
        """Nothing ever puts the object back."""
        objects, in_log = self._truth.store.objects, self._log and self._random.random() < 0.2
        ours = [
            key
            for key in objects
            if (key.startswith((keys.LOG, keys.SNAPSHOTS)) if in_log else keys.attempted(key) is not None)
        ]
        if ours := [key for key in ours if objects[key]]:
            self.destroy(self._random.choice(ours[-12:] if self._random.random() < 0.7 else ours))

    def destroy(self, key, how=None):
        objects, entry = self._truth.store.objects, key.startswith((keys.LOG, keys.SNAPSHOTS))
        how = how or self._random.choice(["lost", "cut off"] + ["corrupt"] * (not entry))
        data = objects.pop(key)
        if how != "lost":
            objects[key] = self._flipped(data) if how == "corrupt" else data[: self._random.randrange(len(data))]
        self._truth.damaged.add(key)
        self._truth.log_damaged |= key.startswith(keys.LOG)
        self._world.step(f"permanent fault: {'entry' if entry else 'object'} {how}", key)

    def spoil(self):
        """A file in a host's or a relay's cache, or the whole of its folder."""
        folders = sorted(self._world.folder.glob("*/refit-cache-*"))
        folder = self._random.choice(folders) if folders else None
        if folder and self._random.random() < 0.1:
            shutil.rmtree(folder)
            self._world.step("fault: cache wiped", folder)
        elif folder and (names := sorted(own.name for own in folder.iterdir() if own.name != "ledger")):
            for path in sorted((folder / self._random.choice(names)).iterdir())[:1]:
                if not path.suffix:
                    times = path.stat()
                    path.write_bytes(self._flipped(path.read_bytes()))
                    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
                    self._world.step("fault: cached file corrupt", path)

    def _flipped(self, data):
        spoiled = bytearray(data)
        spoiled[self._random.randrange(len(data))] ^= 1 << self._random.randrange(8)
        return bytes(spoiled)
