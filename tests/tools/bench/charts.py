"""The charts in the documentation."""

from collections.abc import Sequence
from pathlib import Path

from refit.pipeline.cli.bench.results import medians

LABELS = {
    "sparse_delta": "Refit",
    "xor_delta": "Refit, xor_delta",
    "full": "Refit, full",
    "compact": "Refit, compact",
    "one thread": "Refit, one thread",
    "device base": "Refit, device base",
}
_PANELS = {
    "seconds": ("End to end (ms)", 1e3),
    "wire_bytes": ("Sent (MB)", 1e-6),
    "pause_seconds": ("Generator's pause (ms)", 1e3),
}
_CHARTS = {"headline": "S3 on loopback"}


def draw(part: str, rows: Sequence[dict], folder: Path) -> list[Path]:
    """The part's chart, if it has one."""
    if part not in _CHARTS:
        return []
    folder.mkdir(parents=True, exist_ok=True)
    _bars(rows, _CHARTS[part]).savefig(folder / f"{part}.png", dpi=130, metadata={"Software": None})
    return [folder / f"{part}.png"]


def _bars(rows: Sequence[dict], store: str):
    from matplotlib.figure import Figure

    found = medians(rows)
    first, names = next(iter(found.values())), list(found)
    figure = Figure(figsize=(10, 1.1 + 0.42 * len(names)), layout="constrained")
    for axes, (key, (title, scale)) in zip(figure.subplots(1, 3, sharey=True), _PANELS.items(), strict=True):
        values = [found[name][key] * scale for name in names]
        colours = ["#2563eb" if name == names[0] else "#93c5fd" if name in LABELS else "#94a3b8" for name in names]
        bars = axes.barh([LABELS.get(name, name) for name in names], values, height=0.65, color=colours)
        axes.bar_label(bars, [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values], padding=4)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, max(values) * 1.2), ylim=(len(names) - 0.5, -0.5))
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(
        f"{first['total_bytes'] / 1e6:,.0f} MB of bf16, {first['changed_bytes'] / first['total_bytes']:.2%} changed, "
        f"through {store}, on {first['threads']:.0f} CPU threads. Medians of {len(rows) // len(names)} steps. "
        f"An in-memory copy takes {first['copy_seconds'] * 1e3:.0f} ms.",
        fontsize=9,
        color="#475569",
    )
    return figure
