"""Sizes the KV cache and the recurrent state, to the byte."""

from dataclasses import dataclass

from eke.model.anatomy import Anatomy, Layer
from eke.model.types import BY_NAME
from eke.settings import DEFAULT_BATCH, DEFAULT_UBATCH, Settings

STEP = 256  # caches hold a multiple of this many cells


def _padded(cells: int) -> int:
    return -(-cells // STEP) * STEP


@dataclass(frozen=True)
class KvCache:
    """Sizes the caches of one model, for settings that have a context."""

    anatomy: Anatomy
    settings: Settings
    widest_value: int  # over all layers
    multiplied: bool  # each stream is as long as the whole context

    @classmethod
    def of(cls, anatomy: Anatomy, settings: Settings, multiplies_hybrid: bool = False) -> "KvCache":
        widest = max(layer.kv_heads * layer.value_size for layer in anatomy.layers)
        hybrid = any(layer.state for layer in anatomy.layers)
        return cls(anatomy, settings, widest, multiplies_hybrid and hybrid)

    @property
    def stream_cells(self) -> int:
        return _padded(max(1, _padded(self.settings.context or 1) // self.settings.streams))

    @property
    def ubatch(self) -> int:
        s = self.settings
        return min(s.ubatch or DEFAULT_UBATCH, s.batch or DEFAULT_BATCH, s.context or 1)

    def cells(self, layer: Layer) -> int:
        """Counts the layer's cells in one stream."""
        s = self.settings
        if not layer.window or s.swa_full:
            return self.stream_cells * (s.streams if self.multiplied else 1)
        sharing = s.slots if s.kv_unified else 1
        return _padded(min(self.stream_cells, layer.window * sharing + self.ubatch))

    def cell_bytes(self, layer: Layer, kind: str | None = None) -> int:
        """Sizes one cell in the settings' cache types, or in the type `kind` if that is given."""
        if not layer.kv_heads:
            return 0
        s = self.settings
        keys = layer.kv_heads * layer.key_size + self.anatomy.index_size
        # Without flash attention V is stored transposed, and every layer is padded to the widest.
        values = self.widest_value if s.flash_attn == "off" else layer.kv_heads * layer.value_size
        size = BY_NAME[kind or s.cache_k or "f16"].size(keys)
        return size + (
            0 if self.anatomy.latent else BY_NAME[kind or s.cache_v or "f16"].size(values)
        )

    def read_bytes(self, layer: Layer, kind: str | None = None) -> int:
        """Sizes the cache that the layer reads, which may belong to another layer."""
        return self.cell_bytes(layer, kind) * self.cells(layer) * self.settings.streams

    def kv_bytes(self, layer: Layer) -> int:
        return self.read_bytes(layer) if layer.owns_cache else 0

    def state_bytes(self, layer: Layer, rollback: int = 0) -> int:
        """A speculating server keeps `rollback` earlier copies of it, to take drafts back."""
        return 4 * layer.state * self.settings.slots * (1 + rollback)

    def sequence_bytes(self, layer: Layer) -> int:
        """Counts the bytes that one token reads at the end of a full sequence."""
        cells = min(self.stream_cells, layer.window or self.stream_cells)
        return self.cell_bytes(layer) * cells + 4 * layer.state

    def checkpoint_bytes(self, layer: Layer) -> int:
        """A checkpoint holds what the server cannot roll back: windows and recurrent state."""
        windowed = layer.window and layer.owns_cache and not self.settings.swa_full
        return 4 * layer.state + (self.cell_bytes(layer) * self.cells(layer) if windowed else 0)
