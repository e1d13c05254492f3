"""Reads and corrects the token counts in llama-server's replies."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Prefill:
    """Holds the work that was done for a request before the engine saw it."""

    reused: int  # tokens that it found in the cache
    seconds: float


def include(document: dict[str, Any], earlier: Prefill) -> None:
    """Counts what that prefill computed as computed for this reply, and not as cached."""
    if isinstance(timings := document.get("timings"), dict) and "cache_n" in timings:
        cached = min(timings["cache_n"], earlier.reused)
        timings["prompt_n"] += timings["cache_n"] - cached
        timings["prompt_ms"] += 1000 * earlier.seconds
        timings["cache_n"] = cached
        if timings["prompt_n"] and timings["prompt_ms"]:
            timings["prompt_per_token_ms"] = timings["prompt_ms"] / timings["prompt_n"]
            timings["prompt_per_second"] = 1000 / timings["prompt_per_token_ms"]
    details = (document.get("usage") or {}).get("prompt_tokens_details") or {}
    for counts, key in ((details, "cached_tokens"), (document.get("prompt_progress"), "cache")):
        if counts and key in counts:
            counts[key] = min(counts[key], earlier.reused)


def usage_counts(document: dict[str, Any]) -> dict[str, int]:
    """Reads the counts of the Messages and Responses routes, which may have no timings."""
    usage = (document.get("message") or document.get("response") or document).get("usage") or {}
    counts = {"generated": usage["output_tokens"]} if "output_tokens" in usage else {}
    if "cache_read_input_tokens" in usage:
        counts |= {"cached": usage["cache_read_input_tokens"], "recomputed": usage["input_tokens"]}
    elif (cached := (usage.get("input_tokens_details") or {}).get("cached_tokens")) is not None:
        counts |= {"cached": cached, "recomputed": usage["input_tokens"] - cached}
    return counts
