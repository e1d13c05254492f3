"""The kernel's switches in the environment. csrc/ggml/entry.c reads them inside llama.cpp."""

import os

from eke.errors import BadInput
from eke.settings import ON_OFF

HEAD_SPLIT = "EKE_FA_HEAD_SPLIT"


def head_split(asked: bool | None = None) -> bool:
    """Whether prefill is split by KV head: as asked, else as the environment says, else it is."""
    word = os.environ.get(HEAD_SPLIT) or "on"
    if word not in ON_OFF:
        raise BadInput(f"{HEAD_SPLIT} is {word!r}. Set it to 1, on, 0 or off.")
    return ON_OFF[word] if asked is None else asked
