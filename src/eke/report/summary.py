"""A tuning result as rows of text, for the terminal and the page alike."""

from collections.abc import Mapping
from typing import Any

Result = Mapping[str, Any]  # as `eke tune --json` prints it, by this release or an earlier one
Table = list[list[str]]  # the headings, then the rows


def turn(workload: Mapping[str, Any]) -> str:
    text = "{prompt} new tokens and {generate} generated at depth {depth}".format_map(workload)
    return text + (f", {workload['cold']:.0%} of turns cold" if workload.get("cold") else "")


def wait(side: Result) -> float:
    return float(side.get("wait_seconds") or side["turn_seconds"])


def _seconds(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}" if value >= 0.1 else f"{value:.3f}"


def gain(entry: Result) -> list[str]:
    if not entry.get("gain"):
        return ["", ""]
    span = "{:.2f} to {:.2f}".format(*entry["interval"]) if entry["interval"] else "one pair"
    return [f"{entry['gain']:.2f}×", span]


def headline(result: Result) -> str:
    if result.get("interrupted"):
        return "Stopped early. The best so far is not confirmed."
    if not result["gain"]:
        return "No change was shown to beat the baseline."
    value, span = gain(result)
    pairs = (
        f"95% interval {span}, from {result['pairs']} fresh pairs" if result["interval"] else span
    )
    return f"The winner against baseline: {value} ({pairs})."


def sides(result: Result) -> Table:
    rows = [["", "first token, cold s", "warm s", "prefill t/s", "decode t/s", "wait s"]]
    names = {
        "baseline": "baseline",
        "best": "best so far" if result.get("interrupted") else "winner",
    }
    for key in ("baseline", "best") if result["steps"] else ("baseline",):
        side = result[key]
        cold = _seconds(side.get("first_token_cold"))
        rows.append(
            [
                names[key],
                f"about {cold}" if cold and not side["cold_measured"] else cold,
                _seconds(result["workload"]["prompt"] / side["speed_pp"]),
                f"{side['speed_pp']:.1f}",
                f"{side['speed_tg']:.1f}",
                _seconds(wait(side)),
            ]
        )
    return rows


def remarks(entry: Result) -> list[str]:
    said = []
    if entry.get("acceptance") is not None:
        said.append(f"{entry['acceptance']:.0%} of {entry['drafted']} drafted tokens accepted")
    if (drift := entry.get("drift")) and entry.get("verdict") != "drifts too far":
        said.append(
            f"drift {drift['divergence']:.4f} nats (limit {drift['limit']:g}), "
            f"same top token {drift['same_top']:.0%}"
        )
    return said


def ladder(result: Result) -> Table:
    rows = [["change", "prefill t/s", "decode t/s", "wait s", "gain", "95% interval", ""]]
    for entry in ({**result["baseline"], "change": "baseline"}, *result["steps"]):
        speeds = [f"{entry['speed_pp']:.1f}", f"{entry['speed_tg']:.1f}", _seconds(wait(entry))]
        rows.append([entry["change"], *speeds, *gain(entry), "; ".join(remarks(entry))])
    return rows


def not_taken(result: Result) -> Table:
    rows = [["change", "verdict", "evidence"]]
    for step in result["rejected"]:
        measured = "{} ({})".format(*gain(step)) if step["gain"] else ""
        said = filter(None, [measured, step["detail"], *remarks(step)])
        rows.append([step["change"], step["verdict"], "; ".join(said)])
    return rows


def memory(side: Result) -> Table:
    parts = ("total", "weights", "cache", "compute", "peak", "free", "margin")
    rows = [["MiB", *parts[:4], "buffers are", "measured peak", "free when full", "margin"]]
    for room in side.get("memory", ()):
        sizes = [
            "" if (size := room[f"{p}_bytes"]) is None else f"{size / 2**20:.0f}" for p in parts
        ]
        rows.append([room["name"], *sizes[:4], room["buffers"], *sizes[4:]])
    return rows
