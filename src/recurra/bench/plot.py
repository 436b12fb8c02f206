"""A chart of a run: each row's time before, with the fastest peer, and after, with recurra."""

from collections.abc import Sequence
from importlib.util import find_spec

from recurra.bench.report import Result, duration, geometric_mean


def check_installed() -> None:
    if not find_spec("matplotlib"):
        raise ModuleNotFoundError("--plot needs matplotlib: install recurra's `bench` extra")


def draw(results: Sequence[Result], title: str, path: str) -> None:
    from matplotlib.figure import Figure

    timed = sorted((result for result in results if result["ratio"]), key=lambda result: result["ratio"])
    if not timed:
        raise ValueError("no peer is installed, so there is no ratio to plot")
    figure = Figure(figsize=(7.5, 1.1 + 0.36 * len(timed)), layout="constrained")
    axes, rows = figure.subplots(), range(len(timed))
    before = axes.barh([row + 0.2 for row in rows], 1, 0.38, color="#b8c4cc")
    after = axes.barh(
        [row - 0.2 for row in rows], [1 / each["ratio"] for each in timed], 0.38, color="#2a6f97"
    )

    def label(result: Result, library: str) -> str:
        return f" {library} {duration(result['libraries'][library]['time'])}"

    axes.bar_label(before, [label(each, each["fastest_peer"]) for each in timed], fontsize=8)
    axes.bar_label(after, [f"{label(each, 'recurra')}, {each['ratio']:.1f}x" for each in timed], fontsize=8)
    axes.set_yticks(rows, [result["row"] for result in timed], fontsize=9, parse_math=False)
    axes.set(xticks=[], xlim=(0, 1.4 * max(1, 1 / timed[0]["ratio"])), ylim=(-0.6, len(timed) - 0.4))
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_xlabel(f"time, beside the fastest peer's; geometric mean {geometric_mean(timed):.2f}x")
    axes.set_title(title, fontsize=10)
    figure.savefig(path, dpi=110)
