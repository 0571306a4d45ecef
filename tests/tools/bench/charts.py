"""The charts in the documentation."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from refit.pipeline.cli.bench.summary import medians
from tests.tools.bench.parts import OURS

_LABELS = {"sparse_delta": "refit", "xor_delta": "refit, xor_delta", "full": "refit, full", "compact": "refit, compact"}
_PANELS = {
    "seconds": ("End to end (ms)", 1e3),
    "wire_bytes": ("Sent (MB)", 1e-6),
    "pause_seconds": ("Generator's pause (ms)", 1e3),
}
_CHARTS = {"headline": "", "checkpoints": "", "link": " at 100 Mbit/s"}


def draw(parts: Mapping[str, Sequence[dict]], folder: Path) -> list[Path]:
    """A chart for each part that has several contenders on one workload."""
    drawn = []
    for part in (part for part in _CHARTS if part in parts):
        folder.mkdir(parents=True, exist_ok=True)
        drawn.append(folder / f"{part}.png")
        _bars(parts[part], _CHARTS[part]).savefig(drawn[-1], dpi=130, metadata={"Software": None})
    return drawn


def _bars(rows: Sequence[dict], link: str) -> Figure:
    found = medians(rows)
    first, names = next(iter(found.values())), list(found)
    figure = Figure(figsize=(10, 1.1 + 0.42 * len(names)), layout="constrained")
    for axes, (key, (title, scale)) in zip(figure.subplots(1, 3, sharey=True), _PANELS.items(), strict=True):
        values = [found[name][key] * scale for name in names]
        colours = ["#2563eb" if name == names[0] else "#93c5fd" if name in OURS else "#94a3b8" for name in names]
        bars = axes.barh([_LABELS.get(name, name) for name in names], values, height=0.65, color=colours)
        axes.bar_label(bars, [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values], padding=4)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, max(values) * 1.2), ylim=(len(names) - 0.5, -0.5))
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(
        f"{first['total_bytes'] / 1e6:,.0f} MB of bf16, {first['changed_bytes'] / first['total_bytes']:.2%} changed, "
        f"through SeaweedFS{link}, on {first['threads']:.0f} CPU threads. Medians of {len(rows) // len(names)} steps. "
        f"An in-memory copy takes {first['copy_seconds'] * 1e3:.0f} ms.",
        fontsize=9,
        color="#475569",
    )
    return figure
