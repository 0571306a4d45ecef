"""The fuzz targets on a fixed set of mutations, which needs no fuzzer."""

import random

import pytest

from tests.tools.fuzz import mutations, targets


@pytest.mark.parametrize(
    ("name", "mutate", "count"), [("record", mutations.of_bytes, 5000), ("document", mutations.of_json, 200)]
)
def test_a_mutated_input_is_refused_or_read_within_bounds(name, mutate, count):
    target, sound = targets.TARGETS[name]
    inputs, chance = list(sound()), random.Random(0)
    for _ in range(count):
        target(mutate(chance.choice(inputs), chance))
