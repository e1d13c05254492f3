"""Speed against depth, as an SVG file."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from eke.files import replacing
from eke.measure.stats import estimate

_MODELS = {"sample": "SmolLM2-135M", "twin": "Qwen3-0.6B's shape"}
_COLOURS = {"eke": "#D55E00", "stock": "#555555", "stock, -fa off": "#009E73"}
_PEER_COLOUR = "#0072B2"


def draw(results, path):
    models = [model for model in _MODELS if model in results]
    figure = Figure(figsize=(9, 0.6 + 2.9 * len(models)), layout="constrained", facecolor="white")
    for model, row in zip(models, figure.subplots(len(models), 2, squeeze=False), strict=True):
        for work, axes in zip(("prefill", "decode"), row, strict=True):
            _plot(axes, results[model], work)
            axes.set(title=f"{_MODELS[model]}, {work}", xlabel="tokens in the cache")
        row[0].set_ylabel("tokens a second")
    figure.legend(
        *row[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    with (
        replacing(path) as partial,
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "eke"}),
    ):
        figure.savefig(partial, format=path.suffix[1:], metadata={"Date": None})


def _plot(axes, by_depth, work):
    depths = [int(depth) for depth in by_depth]
    for cache, rivals in next(iter(by_depth.values())).items():
        for name in rivals:
            if not all(name in at[cache] for at in by_depth.values()):
                continue
            speeds = [estimate(at[cache][name][work]).value for at in by_depth.values()]
            axes.plot(
                depths,
                speeds,
                "o-" if cache == "f16" else "s--",
                color=_COLOURS.get(name, _PEER_COLOUR),
                linewidth=2.2 if name == "eke" else 1.2,
                markersize=4,
                label=f"{name}, {cache}",
            )
    axes.set(yscale="log", xticks=depths)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
