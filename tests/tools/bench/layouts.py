"""Steps into experts that the engine has rearranged, against the same experts as they were loaded.

The experts have the sizes of Qwen3-30B-A3B's, and the layouts imitate those of FlashInfer's two kernels.
"""

import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import torch
import torch._dynamo  # the first trace would import it, which takes a second; a real engine already has
from safetensors.torch import save_file
from torch import nn

import refit
from refit.stages.engines.loader.host import Host
from refit.stages.engines.servers.rank import ServedEngine
from tests.weights import step

HIDDEN, INTERMEDIATE = 2048, 768
PLAIN = "As loaded"


def interleaved(weight, run):
    """The two halves of the rows take turns, `run` rows at a time."""
    return weight.unflatten(1, (2, -1, run)).flip(1).transpose(1, 2).reshape(weight.shape)


def blocked(weight):
    """The rows are shuffled within each 32, and the columns are stored in blocks of 128 bytes."""
    return weight.unflatten(1, (-1, 8, 4)).unflatten(-1, (-1, 64)).permute(0, 4, 1, 3, 2, 5).reshape(weight.shape)


LAYOUTS = {
    PLAIN: lambda w13, w2: (w13, w2),
    "Interleaved (CuTe-DSL)": lambda w13, w2: (interleaved(w13, 32), w2),
    "Shuffled and blocked (TRT-LLM)": lambda w13, w2: (blocked(interleaved(w13, 1)), blocked(w2)),
}


class Experts(nn.Module):
    def __init__(self, count, hidden, intermediate):
        super().__init__()
        for name, shape in (("w13", (2 * intermediate, hidden)), ("w2", (hidden, intermediate))):
            setattr(self, name, nn.Parameter(torch.empty(count, *shape, dtype=torch.bfloat16), requires_grad=False))

    def load_weights(self, pairs):
        for name, tensor in pairs:
            expert, part = name.split(".")
            gate, up = self.w13[int(expert)].chunk(2)
            {"gate": gate, "up": up, "down": self.w2[int(expert)]}[part].copy_(tensor)


class Model(nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.experts = Experts(*sizes)

    def load_weights(self, pairs):
        self.experts.load_weights(pairs)


class Rearranging(Host):
    name = "vLLM"

    def __init__(self, checkpoint, weights, sizes, layout):
        self.model, self.checkpoint, self._layout = Model(*sizes), checkpoint, layout
        self.model.load_weights(weights.items())
        self.post_process(self.model.experts)

    def processes(self, module):
        return isinstance(module, Experts)

    def post_process(self, spare):
        spare.w13.data, spare.w2.data = self._layout(spare.w13.data, spare.w2.data)

    def reload(self, weights, modules):
        raise AssertionError("everything should go in place")

    def rederive(self, plain):
        pass


def measure(steps=7, experts=64, hidden=HIDDEN, intermediate=INTERMEDIATE):
    """A row for each layout. The generators take turns at each step, so that all see the same machine."""
    shapes = {"gate": (intermediate, hidden), "up": (intermediate, hidden), "down": (hidden, intermediate)}
    weights = {f"{n}.{part}": torch.randn(shape).bfloat16() for n in range(experts) for part, shape in shapes.items()}
    times = {label: [] for label in LAYOUTS}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="refit-bench-")))
        save_file(weights, folder / "model.safetensors")
        uri, subscribers = f"uri={folder / 'run'}", {}
        publisher = stack.enter_context(refit.publisher(uri, "snapshot.mode=never"))
        for label, layout in LAYOUTS.items():
            engine = ServedEngine(Rearranging(folder, weights, (experts, hidden, intermediate), layout))
            subscribers[label] = stack.enter_context(refit.subscriber(engine, uri))
        for number in range(steps + 2):
            version = publisher.publish(step(weights, 0.01, number) if number else weights).version
            for label, subscriber in subscribers.items():
                start = time.perf_counter()
                pause = subscriber.sync(version).pause_seconds
                times[label].append((time.perf_counter() - start - pause, pause))
    return [
        {
            "layout": label,
            "first_seconds": sum(found[0]),
            "stage_seconds": median(stage for stage, _ in found[2:]),
            "pause_seconds": median(pause for _, pause in found[2:]),
        }
        for label, found in times.items()
    ]


def slowest_write(rows):
    """The longest pause, over that of the experts as they were loaded."""
    pauses = {row["layout"]: row["pause_seconds"] for row in rows}
    plain = pauses.pop(PLAIN)
    return max(pauses.values()) / plain
