"""Sizes the compute buffers that llama.cpp reserves at load, and the scratch taken later.

A compute buffer holds the tensors that are alive at the worst moment of one ubatch: inside the
widest layer, or when the logits are made. The multiples below count those tensors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from eke.engine.binary.capabilities import Capabilities
from eke.model.anatomy import Anatomy, Layer
from eke.plan.memory.kv_cache import KvCache

FLOAT, HALF = 4, 2
PIPELINE_COPIES = 4
_UNKNOWN_FACTOR = 1.25


class LayerPeak(NamedTuple):
    """Holds what one layer needs at its peak, in bytes."""

    activations: int = 0
    attention: int = 0  # the same inside attention, with its scores
    full_mask: int = 0  # in values
    window_mask: int = 0
    scratch: int = 0  # on a GPU

    @classmethod
    def peak(cls, layers: Sequence["LayerPeak"]) -> "LayerPeak":
        return cls(*map(max, zip(*layers, strict=True)))


@dataclass(frozen=True)
class Graph:
    anatomy: Anatomy
    cache: KvCache
    capabilities: Capabilities
    outputs: int  # tokens that the server samples from one batch, at most

    @property
    def _flash(self) -> bool:
        return self.cache.settings.flash_attn != "off"

    def work(self, layer: Layer) -> LayerPeak:
        a, tokens = self.anatomy, self.cache.ubatch
        queries, keys = layer.heads * layer.key_size, layer.kv_heads * layer.key_size
        stream = 5 * a.width + 2 * a.layer_inputs
        if self.capabilities.skips_shared_layers and layer.kv_heads and not layer.owns_cache:
            return LayerPeak(scratch=self._f16_copy(layer))
        routed = 2 * a.width * a.experts_used if layer.feed_forward else 0
        widest = max(3 * layer.feed_forward, routed, 2 * (queries + keys), 4 * layer.mixer)
        activations = FLOAT * tokens * (stream + widest) + 2 * self.cache.state_bytes(layer)

        mask = self.cache.cells(layer) * tokens if layer.heads else 0
        scores = 0 if self._flash else FLOAT * mask * layer.heads
        return LayerPeak(
            activations,
            scores + FLOAT * tokens * (stream + 2 * queries + keys),
            *((0, mask) if layer.window else (mask, 0)),
            # A GPU converts one factor of each product: the activations, or the scores.
            scratch=max(HALF * tokens * layer.feed_forward, scores // 2) + self._f16_copy(layer),
        )

    def _f16_copy(self, layer: Layer) -> int:
        """CUDA's prefill reads a quantised cache through an f16 copy, which grows with its use."""
        s = self.cache.settings
        converted = {s.cache_k, s.cache_v} - {None, "f16"}
        return self.cache.read_bytes(layer, "f16") if converted else 0

    def logits(self) -> int:
        rows = min(self.outputs, self.cache.ubatch) if self.capabilities.lean else self.cache.ubatch
        return FLOAT * rows * (self.anatomy.vocabulary + self.anatomy.width)

    def _masks(self, work: LayerPeak) -> tuple[int, int]:
        """Sizes the masks as built and as cast. Older builds make f32, and attention takes f16."""
        values = work.full_mask + work.window_mask
        if self._flash and self.capabilities.lean:
            return HALF * values, 0
        return FLOAT * values, HALF * values if self._flash else 0

    def _indices(self) -> int:
        """A transposed V cache is written through an index for each value."""
        return 0 if self._flash else 8 * self.cache.ubatch * self.cache.widest_value

    def _hidden(self, lean: int) -> int:
        """Sizes one hidden state for the ubatch, or `lean` of them on a lean build."""
        return (
            FLOAT * self.cache.ubatch * self.anatomy.width * (lean if self.capabilities.lean else 1)
        )

    def _layer_inputs(self) -> int:
        return FLOAT * self.cache.ubatch * self.anatomy.layer_inputs

    def inputs(self, everything: LayerPeak, copies: int) -> int:
        """Returns the bytes that the CPU holds even with no layer of its own."""
        copied = self._masks(everything)[0] + self._indices() + self._hidden(3)
        per_layer = self._layer_inputs() * (2 if self.capabilities.lean and copies == 1 else 1)
        return copies * copied + self._hidden(1) + per_layer

    def resent(self, layers: int) -> int:
        """Sizes the per-layer embeddings that are sent to a device which does not make them."""
        return self._layer_inputs() * layers if self.capabilities.skips_shared_layers else 0

    def buffer(self, work: LayerPeak, logits: int, staged: int = 0) -> int:
        """`staged` bytes of weights or cache are copied in from elsewhere, one layer at a time."""
        built, cast = self._masks(work)
        # Once a mask is cast, what is staged can take the place of the original.
        return self._peak(work, logits, cast + max(built, staged) if cast else built + staged)

    def pipelined_buffer(self, work: LayerPeak, logits: int, first: bool) -> int:
        """Each input is there several times, and its space is never reused."""
        built, cast = self._masks(work)
        if first:
            inputs = built + self._hidden(3) + self._layer_inputs()
        else:
            inputs, cast = (cast or built) + self._hidden(1), 0
        return PIPELINE_COPIES * (inputs + self._indices()) + self._peak(work, logits, cast)

    def _peak(self, work: LayerPeak, logits: int, held: int) -> int:
        layers = held + max(work.activations, work.attention)
        if not self.anatomy.known:
            return round(_UNKNOWN_FACTOR * (layers + logits))
        # The logits reuse the layers' space, except what lies below the last hidden state. That is
        # the allocator's luck: these two shares are fitted to real servers.
        return max(layers, logits + min(work.activations // 2, layers // 5) if logits else 0)
