"""Each model's speed with eke and with its rivals, as an SVG file."""

from statistics import geometric_mean

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.model_tables import COLUMNS, at_best, cases, families
from eke.files import replacing

_COLOURS = ("#D55E00", "#555555", "#0072B2")


def draw(results, path):
    found = list(cases(results))
    figure = Figure(figsize=(9, 1 + 0.55 * len(found)), layout="constrained", facecolor="white")
    row = figure.subplots(1, len(COLUMNS), sharey=True)
    for (work, title), axes in zip(COLUMNS.items(), row, strict=True):
        for place, family in enumerate(families(found[0][2])):
            speeds = [geometric_mean(at_best(rivals, family, work)) for *_, rivals in found]
            heights = np.arange(len(found)) + 0.27 * (place - 1)
            bars = axes.barh(heights, speeds, 0.27, color=_COLOURS[place], label=family)
            axes.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
        axes.set(title=title, xlabel="tokens a second")
        axes.margins(x=0.12, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set_yticks(range(len(found)), [f"{name}\ndepth {depth}" for name, depth, _ in found])
    row[0].invert_yaxis()
    legend = row[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    with (
        replacing(path) as partial,
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "eke"}),
    ):
        figure.savefig(partial, format=path.suffix[1:], metadata={"Date": None})
