from typing import TYPE_CHECKING, Annotated

import typer

from eke.cli.display import aligned, print_json
from eke.cli.options import JsonOption, PlotOption

if TYPE_CHECKING:
    from eke.report.comparison import Match

_SOURCE = (
    "A run's number; a file with the output of eke, llama-sweep-bench or llama-bench; or - to "
    "paste it. Add :N or :baseline to pick one of several results."
)


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help=_SOURCE)],
    b: Annotated[
        str | None, typer.Argument(metavar="B", help="The same. Default: the other result in A.")
    ] = None,
    plot: PlotOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare two results, with their ratio at each depth."""
    from eke.report import compare as side_by_side
    from eke.report.sources import two_curves

    found = side_by_side(*two_curves(a, b))
    if plot:
        from eke.report.charts import write_plot

        write_plot(plot, [found.a, found.b])
    if as_json:
        print_json(found.document())
        return
    for letter, curve in (("A", found.a), ("B", found.b)):
        print(f"{letter}: {curve.name} ({curve.origin})")
    repeated = len({line.depth for line in found.lines}) < len(found.lines)
    rows = [["depth", "prefill A", "B", "faster", "decode A", "B", "faster"]]
    for line in found.lines:
        cells = _cells(line.prefill, repeated) + _cells(line.decode, repeated)
        rows.append([str(line.depth), *cells])
    print(f"\n{aligned(rows)}\n\nSpeeds are in tokens a second.")
    if any(cell.startswith("~") for row in rows for cell in row):
        print("~ marks an estimate between two measured depths.")
    for finding in found.findings:
        print(f"{finding.severity}: {finding}")


def _cells(match: "Match | None", with_size: bool) -> list[str]:
    if match is None:
        return ["", "", ""]
    speeds = [f"{'~' * point.interpolated}{point.speed:.2f}" for point in (match.a, match.b)]
    if with_size:
        speeds[0] = f"({match.a.tokens} tokens) {speeds[0]}"
    return [*speeds, "{} {:.2f}×".format(*match.faster)]
