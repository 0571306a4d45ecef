"""What we ask of ourselves, for the terminal and not the docs. Each target is a ratio of medians from one part."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from refit.pipeline.cli.bench.results import diff_speedup, medians
from refit.pipeline.cli.terminal import table
from tests.tools.bench import features, host_cpu, layouts

OURS, THEIRS = "sparse_delta", "ModelExpress"


class Medians:
    def __init__(self, rows: Sequence[dict]) -> None:
        self.rows = rows

    def row(self, contender: str = OURS, **where) -> dict:
        return medians([row for row in self.rows if where.items() <= row.items()])[contender]

    def __call__(self, key: str, contender: str = OURS, **where) -> float:
        return self.row(contender, **where)[key]


@dataclass(frozen=True)
class Target:
    part: str
    claim: str
    ratio: Callable[[Medians], float]
    least: float | None = None
    most: float | None = None

    def met(self, value: float) -> bool:
        return value >= self.least if self.most is None else value <= self.most


def _against(key: str, theirs: str, ours: str = OURS, **where) -> Callable[[Medians], float]:
    return lambda m: m(key, theirs, **where) / m(key, ours, **where)


def _over(key: str, other: str, ours: str = OURS) -> Callable[[Medians], float]:
    return lambda m: m(key, ours) / m(other, ours)


def _across(case: str, other: str, *keys: str) -> Callable[[Medians], float]:
    return lambda m: sum(m(key, case=case) for key in keys) / sum(m(key, case=other) for key in keys)


def _shards(side: str) -> Callable[[Medians], float]:
    """Memory for each byte of shard, between the fewest ranks and the most: fixed buffers cancel out."""

    def ratio(m: Medians) -> float:
        few, many = (m.row(trainers=pick(row["trainers"] for row in m.rows)) for pick in (min, max))
        memory, shard = (few[key] - many[key] for key in (f"{side}_memory_bytes", f"{side}_shard_bytes"))
        return memory / shard

    return ratio


_MEMORY = ("trainer_memory_bytes", "generator_memory_bytes")
TARGETS = [
    Target("headline", "End to end, times faster than ModelExpress", _against("seconds", THEIRS), least=8),
    Target("headline", "Bytes sent, times fewer than ModelExpress", _against("wire_bytes", THEIRS), least=1.9),
    Target("folder", "End to end, times faster than plain torch", _against("seconds", "plain torch"), least=3.5),
    Target("folder", "End to end, in copies", _over("seconds", "copy_seconds"), most=3.3),
    Target("folder", "Trainer blocked, in copies", _over("stage_seconds", "copy_seconds"), most=1.5),
    Target("folder", "Generator's pause, in copies", _over("pause_seconds", "copy_seconds"), most=0.4),
    *(
        Target("features", claim, lambda m, ratio=ratio: ratio(m.rows), most=most)
        for claim, ratio, most in features.TARGETS
    ),
    *(
        Target(
            "host",
            f"{at} changed: CPU time that it adds, over 0.1's",
            lambda m, at=at: host_cpu.ratio(m.rows, at),
            most=0.5,
        )
        for at in ("1%", "3%")
    ),
    *(
        Target("gpu", claim, _over(key, f"{copy}_seconds", ours), most=most)
        for claim, ours, key, copy, most in (
            ("Host base: end to end, in copies to the host", OURS, "seconds", "to_host", 3),
            ("Device base: end to end, in copies to the host", "device base", "seconds", "to_host", 2),
            ("Host base: trainer blocked, in copies to the host", OURS, "stage_seconds", "to_host", 1.3),
            ("Device base: trainer blocked, in device copies", "device base", "stage_seconds", "copy", 4),
            ("Generator's pause, in device copies", OURS, "pause_seconds", "copy", 1),
        )
    ),
    Target(
        "headline", "xor_delta, times faster than ModelExpress", _against("seconds", THEIRS, "xor_delta"), least=1.3
    ),
    Target("headline", "Bytes sent, in % of the model", lambda m: 100 * m("wire_bytes") / m("total_bytes"), most=0.8),
    Target("headline", "Diff and encode, times faster than XOR", lambda m: diff_speedup(m.row()), least=3),
    *(
        Target("dense", f"{case} changed: {what} over full's", _against(key, OURS, "full", case=case), most=most)
        for case in ("25%", "100%")
        for what, key, most in (("bytes", "wire_bytes", 1), ("time", "seconds", 1.5))
    ),
    Target("large", "Ten times the size: times the time", _across("10x", "1x", "seconds"), most=12),
    Target("large", "Ten times the size: times the memory", _across("10x", "1x", *_MEMORY), most=12),
    Target("small", "20,000 tensors: times the time", _across("20000 tensors", "64 tensors", "seconds"), most=2),
    Target(
        "link", "compact: times fewer bytes than ModelExpress", _against("wire_bytes", THEIRS, "compact"), least=2.6
    ),
    Target("link", "compact at 100 Mbit/s: times faster than planes", _against("seconds", OURS, "compact"), least=1),
    Target("ranks", "Publisher's memory beyond fixed buffers, in shards", _shards("trainer"), most=1.15),
    Target("ranks", "Generator's memory beyond fixed buffers, in shards", _shards("generator"), most=0.15),
    *(
        Target("fanout", claim, lambda m, key=key: m.rows[0][key], most=most)
        for claim, key, most in (
            ("8 ranks to 8: deltas that the replica reads", "replica", 2),
            ("A step with bands, over one without", "growth", 1.05),
            ("16 generators, a cache: deltas out of the store", "cache", 1.25),
            ("16 generators, a relay: deltas out of the store", "relay", 1.25),
            ("Round trips, one version behind", "behind_1", 4),
            ("Round trips, 45 behind", "behind_45", 15),
        )
    ),
    Target(
        "planning",
        "Every tensor split: shares that a rank reads",
        lambda m: m.rows[1]["delta_read_bytes"] / m.rows[1]["delta_share_bytes"],
        most=3,
    ),
    *(
        Target("reload", f"{engine}: {claim}", lambda m, at=at, ratio=ratio: ratio(*m.rows[at : at + 2]), **bound)
        for engine, at in (("vLLM", 0), ("SGLang", 2))
        for claim, ratio, bound in (
            (
                "writing, times faster than its reload",
                lambda a, b: b["write_seconds"] / a["write_seconds"],
                {"least": 4},
            ),
            ("extra host memory, in shards", lambda a, _: a["memory_bytes"] / a["total_bytes"], {"most": 0.15}),
        )
    ),
    Target("layouts", "Writing rearranged experts, over plain ones", lambda m: layouts.slowest_write(m.rows), most=2),
    Target("replica", "Most bytes read, in models", _over("most_read_bytes", "total_bytes", "history"), most=1.5),
    Target("replica", "Time to start, over a checkpoint's", _against("seconds", "history", "checkpoint"), most=1.25),
    *(
        Target("history", claim, lambda m, ratio=ratio: max(map(ratio, m.rows)), most=most)
        for claim, ratio, most in (
            ("The store's growth, over the deltas", lambda row: row["growth"], 2.1),
            ("The reported total's error, in %", lambda row: 100 * abs(row["reported"] - 1), 1),
            ("Read by a bisection, over all the deltas", lambda row: row["bisection"], 2),
        )
    ),
    Target("models", "Most extra host memory, in shards", lambda m: max(r["memory_share"] for r in m.rows), most=0.15),
    Target("region", "Times sooner through a relay", lambda m: m.rows[0]["seconds"] / m.rows[1]["seconds"], least=4),
]


def verdicts(parts: Mapping[str, Sequence[dict]]) -> str:
    lines = []
    for target in (target for target in TARGETS if target.part in parts):
        bound = f"at least {target.least}" if target.most is None else f"at most {target.most}"
        with suppress(KeyError):  # the part gpu, tried on a CPU, has no copy to the host
            value = target.ratio(Medians(parts[target.part]))
            lines.append([target.part, target.claim, bound, f"{value:.2f}", "met" if target.met(value) else "MISSED"])
    return table(["part", "", "target", "measured", ""], lines, left=3)
