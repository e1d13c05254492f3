"""Which changes are worth measuring, and in what order. Rules of thumb decide nothing else."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from eke.settings import DEFAULT_BATCH, DEFAULT_UBATCH, Settings

_UBATCH_RANGE = (64, 4096)


@dataclass(frozen=True)
class Change:
    label: str  # unique within a run
    settings: Settings  # with the change made
    lossy: bool = False
    required: bool = False  # the user asked for it, so it stays even if it is no faster


@dataclass(frozen=True, kw_only=True)
class Space:
    fixed: frozenset[str] = frozenset()  # fields of Settings that the user has set
    kernel: bool  # whether eke's kernel may be tried
    kernel_required: bool = False
    flash_by_default: bool  # what the engine chose for the baseline
    cache_types: tuple[str, ...]
    default_threads: int
    cores: int
    threads: int
    prompt: int

    def changes(self, best: Settings) -> Iterator[Change]:
        """Each differs from `best` in one respect. The largest expected gains come first."""
        if self.default_threads > self.threads and not self.fixed & {"threads", "threads_batch"}:
            quota = replace(best, threads=self.cores)
            yield Change(f"{self.cores} threads, as the quota allows", quota)
        if self.kernel:
            with_kernel = replace(best, attention="eke", flash_attn="on")
            yield Change("eke's attention kernel", with_kernel, required=self.kernel_required)
        # On the kernel, turning flash attention off is the least likely gain; otherwise the most.
        if best.attention != "eke":
            yield from self._flash(best)
        yield from self._cache(best)
        yield from self._threads(best)
        yield from self._ubatch(best)
        if best.attention == "eke" and not self.kernel_required:
            yield from self._flash(best)

    def _flash_is_on(self, best: Settings) -> bool:
        return best.flash_attn == "on" if best.flash_attn else self.flash_by_default

    def _flash(self, best: Settings) -> Iterator[Change]:
        if "flash_attn" in self.fixed:
            return
        if not self._flash_is_on(best):
            if not self.flash_by_default:
                yield Change("flash attention on", replace(best, flash_attn="on"))
        elif not best.quantised_v:
            if best.attention == "eke" or self.flash_by_default:
                off = replace(best, flash_attn="off", attention="stock")
                yield Change("flash attention off", off)
        elif "cache_v" not in self.fixed:
            off = replace(best, flash_attn="off", attention="stock", cache_k=None, cache_v=None)
            yield Change("flash attention off, which needs the f16 cache", off)

    def _cache(self, best: Settings) -> Iterator[Change]:
        # K and V together: on many GPU builds a mix silently moves attention to the CPU.
        free = not self.fixed & {"cache_k", "cache_v"}
        if free and "q8_0" in self.cache_types and self._flash_is_on(best):
            yield Change("q8_0 cache", replace(best, cache_k="q8_0", cache_v="q8_0"), lossy=True)

    def _threads(self, best: Settings) -> Iterator[Change]:
        if "threads" in self.fixed:  # which also sets the prefill's, unless that is given
            return
        decode = best.threads or self.default_threads
        prefill = best.threads_batch or decode
        # Prefill is bound by arithmetic and may gain from SMT; decode by memory, and may want less.
        for count in dict.fromkeys((self.threads, self.cores)):
            if count != prefill and "threads_batch" not in self.fixed:
                yield Change(f"{_threads(count)} for prefill", replace(best, threads_batch=count))
        for count in dict.fromkeys((self.cores, self.cores - 1, self.cores // 2, self.threads)):
            if count > 0 and count not in (decode, self.default_threads):
                changed = replace(best, threads=count, threads_batch=prefill)
                yield Change(f"{_threads(count)} for decode", changed)

    def _ubatch(self, best: Settings) -> Iterator[Change]:
        """Walks away from the default for as long as that keeps winning."""
        if "ubatch" in self.fixed:
            return
        batch = best.batch or DEFAULT_BATCH
        start = min(DEFAULT_UBATCH, batch)
        now, (low, high) = best.ubatch or start, _UBATCH_RANGE
        if start <= now < self.prompt and now * 2 <= min(batch, high):
            yield Change(f"ubatch {now * 2}", replace(best, ubatch=now * 2))
        smaller = now // 2
        while smaller >= self.prompt:  # any ubatch that holds the prompt does the same work
            smaller //= 2
        if now <= start and smaller >= low:
            yield Change(f"ubatch {smaller}", replace(best, ubatch=smaller))


def _threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"
