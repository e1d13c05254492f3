"""A mix, such as Q4_K_M, says which storage type each matrix of a quantised model gets."""

from collections.abc import Callable, Container
from dataclasses import dataclass


@dataclass(frozen=True)
class Mix:
    name: str  # as llama-quantize names it, such as Q4_K_M
    matrix_type: Callable[[str], str]  # maps a tensor's name to a type's name, such as q6_k


def plain_mix(name: str, kind: str) -> Mix:
    """One type throughout, except for a Q6_K output matrix."""
    return Mix(name, lambda tensor: "q6_k" if tensor == "output.weight" else kind)


def q4_k_m(finer_layers: Container[int], tied: bool = False) -> Mix:
    """Q4_K, with Q6_K for the output matrix and for attn_v and ffn_down in `finer_layers`."""

    def matrix_type(tensor: str) -> str:
        if "attn_v" in tensor or "ffn_down" in tensor:
            finer = int(tensor.split(".")[1]) in finer_layers
        else:
            finer = tensor == ("token_embd.weight" if tied else "output.weight")
        return "q6_k" if finer else "q4_k"

    return Mix("Q4_K_M", matrix_type)


def favoured_layers(layers: int) -> set[int]:
    """Where llama-quantize spends more bits: the first and last eighths, and every third one."""
    start, end = layers // 8, 7 * layers // 8
    return {*range(start), *range(start + 2, end, 3), *range(end, layers)}


Q8_0 = Mix("Q8_0", lambda _: "q8_0")
