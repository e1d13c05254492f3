"""Makes a deep cache from a shallow one, by repeating the rows of a saved slot.

Attention takes as long on repeated rows as on any others, and stock llama.cpp would need hours to
prefill the deepest case. It suits plain models and hybrids, whose recurrent state follows the cache
and is kept as it is. The layout is found from the file itself, since forks differ in what they keep
for each cell:

    magic, version, token count, tokens; anything; cell count; for each cell, its position and more;
    whether V is transposed; layer count; anything; each layer's K; each layer's V; anything.
"""

import struct

import numpy as np

from eke.errors import EkeError

_UNKNOWN = "An engine saves its cache in an unknown layout. Leave it out, or use --depths 0."


def deepen(source, target, cells, tokens):
    """`source` holds `cells` cells. `target` gets as many as `tokens`, a multiple of that."""
    data, times = source.read_bytes(), len(tokens) // cells
    after_tokens = 12 + 4 * struct.unpack_from("<I", data, 8)[0]
    first_cell = data.index(struct.pack("<Ii", cells, 0), after_tokens) + 4
    records = _cell_records(data, first_cell, cells)
    at = first_cell + records.nbytes
    transposed, layers = struct.unpack_from("<II", data, at)
    first_tensor = _first_tensor(data, at + 8, cells)
    records = np.tile(records, (times, 1))
    records[:, 0] = np.arange(len(tokens))

    with target.open("wb") as out:
        out.write(data[:8] + struct.pack(f"<I{len(tokens)}i", len(tokens), *tokens))
        out.write(data[after_tokens : first_cell - 4] + struct.pack("<I", len(tokens)))
        out.write(records.tobytes() + data[at:first_tensor])
        at = first_tensor
        for tensor in range(2 * layers):
            if transposed and tensor >= layers:
                _, cell_bytes, runs = struct.unpack_from("<iII", data, at)
            else:
                (_, cell_bytes), runs = struct.unpack_from("<iQ", data, at), 1
            values = np.frombuffer(data, np.uint8, runs * cells * cell_bytes, at + 12)
            out.write(data[at : at + 12] + np.tile(values.reshape(runs, -1), times).tobytes())
            at += 12 + values.size
        last_position = [struct.pack("<Ii", 1, count - 1) for count in (cells, len(tokens))]
        out.write(data[at : at + 8].replace(*last_position) + data[at + 8 :])


def _cell_records(data, start, cells):
    for words in range(1, 9):
        records = np.frombuffer(data, "<i4", cells * words, start).reshape(cells, words)
        if np.array_equal(records[:, 0], np.arange(cells)):
            return records
    raise EkeError(_UNKNOWN)


def _first_tensor(data, start, cells):
    """It starts with its type and row size, and the next layer's starts with the same."""
    for at in range(start, start + 64, 4):
        row_bytes = struct.unpack_from("<Q", data, at + 4)[0]
        if row_bytes and data.startswith(
            data[at : at + 12], min(at + 12 + cells * row_bytes, len(data))
        ):
            return at
    raise EkeError(_UNKNOWN)
