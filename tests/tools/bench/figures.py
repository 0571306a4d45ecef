"""The figures in the docs. Each stands between `<!-- bench:NAME -->` and `<!-- /bench -->`, on any page."""

import os
import platform
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from refit.pipeline.cli.bench.results import medians
from refit.pipeline.cli.terminal import size
from tests.tools.bench.charts import LABELS, draw
from tests.tools.bench.fanout import LABELS as FANOUT_LABELS

Rows = Sequence[dict]
MARKED = re.compile(r"(?s)(<!-- bench:(\S+) -->\n).*?(<!-- /bench -->)")


def write(part: str, rows: Rows, root: Path) -> list[Path]:
    """Rewrite this part's figures and chart, and leave all others as they are. Gives the files."""

    def fill(found: re.Match) -> str:
        source, render = FIGURES[found[2]]
        if source != part:
            return found[0]
        figure, measured_on = render(rows), rows[0]["machine"]
        # The page's own text names the usual machine, so only a figure from another one says where it was measured.
        if not found[2].endswith("-summary") and measured_on not in " ".join(MARKED.sub("", found.string).split()):
            figure += f"\n\nMeasured on {measured_on}."
        return f"{found[1]}{figure}\n{found[3]}"

    written = draw(part, rows, root / "docs" / "images")
    for page in pages(root):
        if (text := MARKED.sub(fill, before := page.read_text())) != before:
            page.write_text(text)
            written.append(page)
    return written


def pages(root: Path) -> list[Path]:
    return [*root.glob("README.md"), *sorted(root.glob("docs/**/*.md"))]


def machine(device: str) -> str:
    name = platform.machine()
    with suppress(OSError, TypeError):
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    gpu = "" if device == "cpu" else f"one {torch.cuda.get_device_name(device)} and "
    return f"{gpu}{len(os.sched_getaffinity(0))} cores ({name}), with torch {torch.__version__.partition('+')[0]}"


def _table(header: Sequence[str], lines: Iterable[Sequence[object]], caption: str = "") -> str:
    cells = [f"| {' | '.join(map(str, line))} |" for line in (header, *lines)]
    return "\n".join(["", cells[0], "|---" * len(header) + "|", *cells[1:], "", _prose(caption)]).rstrip()


def _prose(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


def _ms(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:,.{int(seconds < 0.01)}f} ms"


def _steps(rows: Rows) -> str:
    return f"Medians of {len({row['step'] for row in rows})} steps."


def _contenders(rows: Rows) -> str:
    """Each contender's bytes and times, and how much longer it takes than the first."""
    found = medians(rows)
    ours = next(iter(found.values()))
    lines = [
        [LABELS.get(name, name), size(row["wire_bytes"]), size(row["written_bytes"])]
        + [_ms(row[key]) for key in _TIMES]
        + [f"{row['seconds'] / ours['seconds']:.1f}x"]
        for name, row in found.items()
    ]
    host = f" on the device, and {_ms(ours['to_host_seconds'])} to the host" if ours.get("to_host_seconds") else ""
    caption = (
        f"{size(ours['total_bytes'])} of weights, {ours['changed_bytes'] / ours['total_bytes']:.2%} changed. "
        f"{_steps(rows)} One copy takes {_ms(ours['copy_seconds'])}{host}."
    )
    return _table(["", "Sent", "With snapshots", *_TIMES.values(), "Ratio"], lines, caption)


_TIMES = {"stage_seconds": "Trainer blocked", "pause_seconds": "Generator's pause", "seconds": "End to end"}


def _cases(rows: Rows, title: str, memory: bool = False) -> str:
    """A line for each case and contender. A size that all the models share is given once, below the table."""
    sides = ("trainer", "generator") if memory else ()
    sizes = list(dict.fromkeys(size(row["total_bytes"]) for row in rows))
    lines = [
        [case if name == "sparse_delta" else f"{case}, `graph={name}`", size(row["wire_bytes"])]
        + [_ms(row[key]) for key in _TIMES]
        + [size(row[f"{side}_memory_bytes"]) for side in sides]
        for case in dict.fromkeys(row["case"] for row in rows)
        for name, row in medians([row for row in rows if row["case"] == case]).items()
    ]
    header = [title, "Sent", *_TIMES.values(), *(f"{side.title()}'s memory" for side in sides)]
    return _table(header, lines, f"{' and '.join(sizes)} of weights. {_steps(rows)}")


def _headline_summary(rows: Rows) -> str:
    ours, theirs = (medians(rows)[name] for name in ("sparse_delta", "ModelExpress"))
    return _prose(
        f"Through S3, a step reaches the generator {theirs['seconds'] / ours['seconds']:.1f} times as fast as with "
        f"ModelExpress 0.7.0. It sends {size(ours['wire_bytes'])} of a {size(ours['total_bytes'])} model, where "
        f"ModelExpress sends {size(theirs['wire_bytes'])}. With snapshots for late joiners, the trainers write "
        f"{size(ours['written_bytes'])} and {size(theirs['written_bytes'])} for a step."
    )


def _folder_summary(rows: Rows) -> str:
    ours, alone, plain, verl = medians(rows).values()
    return _prose(
        f"Through a folder, it is {plain['seconds'] / ours['seconds']:.1f} times as fast as a sparse sync in plain "
        f"torch, and {verl['seconds'] / ours['seconds']:.1f} times as fast as verl's. It blocks the trainer for "
        f"{_ms(ours['stage_seconds'])} and pauses the generator for {_ms(ours['pause_seconds'])}, or "
        f"{_ms(alone['pause_seconds'])} if only one core is free. One copy of the model in memory takes "
        f"{_ms(ours['copy_seconds'])}."
    )


def _vllm(rows: Rows) -> str:
    times = {"publish_seconds": "Publishing", "pause_seconds": "From pause to resume", "seconds": "End to end"}
    lines = [
        [LABELS.get(name, f"`{name}`"), size(row["wire_bytes"]), *(_ms(row[key]) for key in times)]
        for name, row in medians(rows).items()
    ]
    return _table(["", "Sent", *times.values()], lines, _steps(rows))


def _reload(rows: Rows) -> str:
    times = {
        "write_seconds": "Writing",
        "pause_seconds": "From pause to resume",
        "token_gap_seconds": "Longest token gap",
    }
    lines = [[row["engine"], row["way"], *(_ms(row[key]) for key in times)] for row in rows]
    total = rows[0]["total_bytes"]
    memory = max(ours["memory_bytes"] for ours in rows[::2])
    caption = (
        f"{size(total)} of weights, {rows[0]['changed_bytes'] / total:.2%} changed. Medians of {rows[0]['rounds']} "
        f"steps. Refit takes {memory / total:.2f} of the weights' size in extra host memory."
    )
    return _table(["Engine", "Updated by", *times.values()], lines, caption)


def _replica(rows: Rows) -> str:
    ours, usual = (medians(rows)[way] for way in ("history", "checkpoint"))
    return _prose(
        f"From a history it first answers after {ours['seconds']:.1f} s, and from a checkpoint after "
        f"{usual['seconds']:.1f} s. Its host memory peaks at {size(ours['memory_bytes'])} and "
        f"{size(usual['memory_bytes'])}. It reads {size(ours['read_bytes'])} for {size(ours['total_bytes'])} of "
        f"weights; at any of {ours['versions']:.0f} versions, a new generator read at most "
        f"{ours['most_read_bytes'] / ours['total_bytes']:.2f} times the weights."
    )


def _span(values: Iterable[float], show: Callable[[float], str]) -> str:
    """The least and the greatest value, or just one if they look the same."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(map(show, (ordered[0], ordered[-1]))))


def _models(rows: Rows) -> str:
    plain = [row for row in rows if row["model"] != "fp8"]
    (fp8,) = (row for row in rows if row["model"] == "fp8")
    return _prose(
        f"In {len(plain)} architectures of {_span((row['total_bytes'] for row in plain), size)}, a rank's extra memory "
        f"is {_span((row['memory_share'] for row in plain), '{:.1%}'.format)} of the weights, and in an FP8 model of "
        f"{size(fp8['total_bytes'])} it is {fp8['memory_share']:.1%}. Loading Refit's code and tracing the loader take "
        f"another {_span((row['fixed_bytes'] for row in rows), size)}, once."
    )


def _vllm_summary(rows: Rows) -> str:
    ours, from_disk, patched = (_ms(row["pause_seconds"]) for row in medians(rows).values())
    return _prose(
        f"A server adds its own pause and resume. A real vLLM on the CPU is paused for {ours} in all, for {from_disk} "
        f"with its own `sparse_disk`, and for {patched} with its `checkpoint_weight_patch`."
    )


def _ranks(rows: Rows) -> str:
    lines = [
        [ranks]
        + [
            cell
            for side in ("trainer", "generator")
            for cell in (_ms(row[f"{side}_cpu_seconds"]), size(row[f"{side}_memory_bytes"]))
        ]
        for ranks, row in medians(rows, "trainers").items()
    ]
    sides = [f"{side}'s {what}" for side in ("Trainer", "Generator") for what in ("CPU time", "memory")]
    return _table(["Ranks", *sides], lines, _steps(rows))


def _features(rows: Rows) -> str:
    (command,) = (row for row in rows if row["feature"] == "inspect")
    times = {"stage_seconds": "Trainer blocked", "generator_seconds": "Publish to install", "seconds": "End to end"}
    lines = [
        [f"{row['feature']}, {100 * row['density']:g}%", f"{row['wire_bytes'] / 1e6:.2f} MB"]
        + [_ms(row[key]) for key in times]
        for row in rows
        if row["feature"] not in ("inspect", "waking", "one behind")  # the last two only repeat a plain step
    ]
    waking_s = max(row["waking_seconds"] or 0 for row in rows)
    caption = (
        f"A waiting generator wakes within {int(waking_s * 1e3) + 1} ms. "
        f"`refit inspect` takes {_ms(command['seconds'])}. One copy takes {_ms(rows[0]['copy_seconds'])}."
    )
    return _table(["Case, and share changed", "Sent", *times.values()], lines, caption)


def _audit(rows: Rows) -> str:
    (row,) = rows
    return _prose(
        f"A step stores {size(row['stored_bytes'])}. The trainer's publish takes {_ms(row['publish_seconds'])}, the "
        f"generator's check {_ms(row['check_seconds'])}, and one copy {_ms(row['copy_seconds'])}."
    )


def _history(rows: Rows) -> str:
    return _prose(
        " ".join(
            f"At {row['changed_share']:.1%} changed, a delta has {size(row['delta_bytes'])}, the store grows by "
            f"{row['growth']:.2f} times the deltas, and a bisection reads {row['bisection']:.2f} times the deltas."
            for row in rows
        )
    )


def _nixl(rows: Rows) -> str:
    """The table is of TCP. UCX's default transport copies within the host, so only its totals are given."""
    times = {"wire_seconds": "On the wire", "seconds": "End to end", "pause_seconds": "Pause"}
    tcp = [row for row in rows if row["transport"] == "tcp"]
    local = {row["method"]: _ms(row["seconds"]) for row in rows if row["transport"] == "default"}
    idle = _span((row["idle_core_share"] for row in rows if row["idle_core_share"] is not None), "{:.1%}".format)
    caption = (
        f"Copying directly between the processes, as UCX does by default, a bare read takes {local['bare read']}, "
        f"`whole` {local['whole']} and `delta` {local['delta']}. Idle, Refit uses {idle} of a core."
    )
    lines = ([row["method"], size(row["bytes"]), *(_ms(row[key]) for key in times)] for row in tcp)
    return _table(["Over TCP", "Sent", *times.values()], lines, caption)


def _fanout(rows: Rows) -> str:
    return _table(["", "Count"], ([label, f"{rows[0][key]:.3g}"] for key, label in FANOUT_LABELS.items()))


def _region(rows: Rows) -> str:
    direct, relayed = rows
    return _prose(
        f"Reading the store, all are current after {direct['seconds']:.1f} s, and the link carries "
        f"{direct['link_bytes'] / direct['delta_bytes']:.2f} deltas of {size(direct['delta_bytes'])}. With a relay "
        f"beside them, that is {relayed['seconds']:.1f} s and {relayed['link_bytes'] / relayed['delta_bytes']:.2f} "
        f"deltas. A round trip takes {_ms(direct['round_trip_seconds'])}."
    )


def _cell(key: str, value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if key.endswith(("seconds", "bytes")):
        return _ms(value) if key.endswith("seconds") else size(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:.2f}"


def _columns(sideways: bool = False, **titles: str) -> Callable[[Rows], str]:
    """Some of the rows' own columns, under these titles."""

    def render(rows: Rows) -> str:
        lines = [list(titles.values()), *([_cell(key, row[key]) for key in titles] for row in rows)]
        header, *lines = zip(*lines, strict=True) if sideways else lines
        return _table(header, lines)

    return render


# By its marker's name: the part whose rows a figure shows, and the function that gives its text.
FIGURES: dict[str, tuple[str, Callable[[Rows], str]]] = {
    **{part: (part, _contenders) for part in ("headline", "folder", "checkpoints", "link", "gpu")},
    "headline-summary": ("headline", _headline_summary),
    "folder-summary": ("folder", _folder_summary),
    "vllm": ("vllm", _vllm),
    "vllm-summary": ("vllm", _vllm_summary),
    "reload": ("reload", _reload),
    "layouts": (
        "layouts",
        _columns(layout="Layout", first_seconds="First sync", stage_seconds="Staging", pause_seconds="Pause"),
    ),
    "replica": ("replica", _replica),
    "models": ("models", _models),
    "dense": ("dense", lambda rows: _cases(rows, "Changed")),
    "large": ("large", lambda rows: _cases(rows, "Size", memory=True)),
    "small": ("small", lambda rows: _cases(rows, "Held in")),
    "ranks": ("ranks", _ranks),
    "planning": (
        "planning",
        _columns(
            sideways=True,
            trainer_layout="The trainer holds",
            trainer_plan_seconds="Planning on a trainer rank",
            leader_plan_seconds="Extra on its leader",
            generator_plan_seconds="Planning on a generator rank",
            layout_once_bytes="Layout, read once",
            manifest_each_step_bytes="Manifest, read by each replica at each step",
            generator_shard_bytes="A generator rank's weights",
            delta_share_bytes="Its share of the delta",
            delta_read_bytes="The records that hold that share",
        ),
    ),
    "audit": ("audit", _audit),
    "features": ("features", _features),
    "history": ("history", _history),
    "host": (
        "host",
        _columns(
            base="`diff.base`",
            changed="Changed",
            release="Refit",
            trainer_seconds="Trainer",
            generator_seconds="Generator",
            both_seconds="Both, less the store",
            added_seconds="Added by the changes",
        ),
    ),
    "quantised": (
        "quantised",
        _columns(
            format="Format",
            total_bytes="Weights",
            wire_bytes="Sent for a step",
            stage_seconds="Trainer blocked",
        ),
    ),
    "fanout": ("fanout", _fanout),
    "region": ("region", _region),
    "watchers": (
        "watchers",
        _columns(stalled="Stalled watchers", median_seconds="Median", p99_seconds="99th percentile"),
    ),
    "nixl": ("nixl", _nixl),
}
