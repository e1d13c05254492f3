"""The one description of a llama.cpp configuration. Only `eke.engine` spells it as flags."""

from dataclasses import dataclass
from typing import Literal

from eke.errors import BadInput

Attention = Literal["eke", "stock"]

ON_OFF = {"on": True, "1": True, "off": False, "0": False}
DEFAULT_BATCH, DEFAULT_UBATCH = 2048, 512  # llama.cpp's own
MAX_CONTEXT = 1 << 24

_RANGES = {
    "context": (1, MAX_CONTEXT),
    "batch": (1, 1 << 20),
    "ubatch": (1, 1 << 20),
    "threads": (1, 512),
    "threads_batch": (1, 512),
    "gpu_layers": (0, 1 << 20),
    "slots": (1, 256),
    "n_cpu_moe": (0, 1 << 20),
    "moe_cache_mib": (0, 1 << 24),
    "cache_ram": (-1, 1 << 24),
    "checkpoints": (0, 1 << 16),
    "weight_copy_mib": (0, 1 << 24),
}
_CHOICES = {"flash_attn": ("on", "off"), "attention": ("eke", "stock"), "kernels": ("eke", "stock")}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None leaves a choice open: to eke where it makes one, else to the engine's default."""

    context: int | None = None
    batch: int | None = None
    ubatch: int | None = None
    threads: int | None = None
    threads_batch: int | None = None
    gpu_layers: int | None = None
    slots: int = 1
    flash_attn: Literal["on", "off"] | None = None
    cache_k: str | None = None
    cache_v: str | None = None
    tensor_split: str | None = None
    split_mode: str | None = None
    n_cpu_moe: int | None = None
    moe_cache_mib: int | None = None  # a cache on the GPU for the experts kept in RAM
    cache_ram: int | None = None  # MiB for the server's prompt cache; -1 for no limit
    checkpoints: int | None = None  # of windowed or recurrent state, for each slot
    kv_unified: bool = False
    swa_full: bool = False
    rpc: str | None = None
    no_repack: bool | None = None  # llama.cpp leaves its own weights as the file has them
    kernels: Attention | None = None  # for every op on the CPU, unless `attention` differs
    kernel_ops: tuple[str, ...] | None = None  # those that the engine admitted, beside attention
    weight_copy_mib: int | None = None  # for the kernels' interleaved copies of dense weights
    attention: Attention | None = None
    fa_head_split: bool | None = None  # whether eke's kernel shares out KV heads in prefill
    hexagon_head_split: bool | None = None  # the same, for llama.cpp's Hexagon backend
    extra: tuple[str, ...] = ()  # goes to the engine unchanged

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if getattr(self, name) is not None:
                check_range(name.replace("_", " "), getattr(self, name), low, high)
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise BadInput(f"{name} is {getattr(self, name)!r}. Use {' or '.join(choices)}.")
        if self.flash_attn == "off" and self.attention == "eke":
            raise BadInput("eke's kernel is flash attention. Drop -fa off or --attention eke.")
        if self.flash_attn == "off" and self.quantised_v:
            raise BadInput(
                f"A {self.cache_v} V cache needs flash attention. Use -fa on, or drop -ctv."
            )

    @property
    def attention_kernel(self) -> Attention | None:
        return self.attention or self.kernels

    @property
    def quantised_v(self) -> bool:
        return self.cache_v not in (None, "f16", "bf16", "f32")

    @property
    def streams(self) -> int:
        """Into how many equal parts the slots divide the context."""
        return 1 if self.kv_unified else self.slots


def check_range(name: str, value: float, low: int, high: int) -> None:
    if not low <= value <= high:
        raise BadInput(f"{value} is out of range for {name}. Use {low} to {high}.")
