/* What a file in types/ is written with. It reads the fields of one block for a whole strip, and
 * puts out levels and scales. The reader decides where the fields come from, and what becomes of
 * the rest.
 *
 * An interleaved copy of a strip holds each field for all its rows side by side, so the field that
 * is n bytes into a row is n * LANES bytes into the strip, and needs no transposing. */
#ifndef EKE_READER_H
#define EKE_READER_H

#include "format.h"

enum { FEW = 4 };

enum purpose {
    MULTIPLY,  /* by up to a FEW rows of activations, as it goes */
    UNPACK,    /* for more rows */
    INTERLEAVE /* the fields into a copy */
};

/* A place in a strip. */
typedef struct {
    const char *at;  /* the next block: of the first row, or of all if they are interleaved */
    int64_t stride;  /* between rows, or 0 if they are interleaved */
    uintptr_t ahead; /* what to prefetch next */
    const uint32_t *codebook;
} cursor;

typedef struct {
    format f;
    int block_bytes;
    enum purpose purpose;
    bool interleaved;
    int rows; /* of activations. These five are constants, in each copy of the code. */
    cursor from;
    char *copy;
    unpacked *to;
    int block, group; /* within the span */
    words factor;
    /* Each of these has one for each row. As arrays here, they would hide the constants from clang.
     */
    const activations **x;
    partial *partial;
    words *total;
    vec *sum;
} reader;

/* Reading */

INLINE void copy_field(const reader *r, int offset, const int size) {
    for (int i = 0; r->purpose == INTERLEAVE && i < LANES; i++)
        memcpy(r->copy + offset * LANES + i * size, r->from.at + i * r->from.stride + offset,
               (size_t)size);
}

/* `count` is a multiple of 4. */
INLINE void read_words(const reader *r, int offset, words *out, const int count) {
    if (r->interleaved)
        EACH(i, count) out[i] = words_load(r->from.at + (offset + 4 * i) * LANES);
    else
        EACH(i, count / 4)
            words_transpose(out + 4 * i, r->from.at + offset + 16 * i, r->from.stride);
    if (r->purpose == INTERLEAVE)
        EACH(i, count) words_store(r->copy + (offset + 4 * i) * LANES, out[i]);
}

INLINE words gather_strided(const char *p, int64_t stride) {
    int64_t offsets[LANES];
    EACH(i, LANES) offsets[i] = i * stride;
    return words_gather(p, offsets);
}

/* A field of 1 or 4 bytes, in the low bytes of each word. The others hold anything. */
INLINE words read_field(const reader *r, int offset, const int size) {
    copy_field(r, offset, size);
    if (!r->interleaved) return gather_strided(r->from.at + offset, r->from.stride);
    const char *field = r->from.at + offset * LANES;
    return size == 4 ? words_load(field) : gather_strided(field, size);
}

/* An f16 at the start or the end of the block. */
INLINE vec read_half(const reader *r, const int offset) {
    copy_field(r, offset, 2);
    if (r->interleaved) return vec_load_f16(r->from.at + offset * LANES);
    const words word = gather_strided(r->from.at + (offset ? offset - 2 : 0), r->from.stride);
    return halves_to_vec(offset ? words_right(word, 16) : word);
}

/* Decoding */

/* In each byte, `width` bits moved from one place to another, and zeros in the rest. */
INLINE words bit_field(words x, const int from, const int width, const int to) {
    const words moved = from > to   ? words_right(x, from - to)
                        : from < to ? words_left(x, to - from)
                                    : x;
    return words_and(moved, words_all(0x01010101u * (((1u << width) - 1) << to)));
}

INLINE words nibbles(words x, const int which) { return bit_field(x, 4 * which, 4, 0); }

/* Putting out */

/* Prefetches are spread over the groups, since a burst of them would stall the arithmetic. The
 * tiles do it for unpacked weights. */
INLINE void look_ahead(reader *r) {
    if (r->purpose == UNPACK) return;
    const int groups = r->f.block / r->f.group,
              bytes = (r->block_bytes * LANES + groups - 1) / groups;
    EACH(i, (bytes + CACHE_LINE - 1) / CACHE_LINE)
        prefetch((const char *)(r->from.ahead + (uintptr_t)i * CACHE_LINE));
    r->from.ahead += (uintptr_t)bytes;
}

/* In a block of SPAN, starts any of its groups, whose scale is one byte of `scales`. */
INLINE void begin_group(reader *r, int group, words scales, const int byte, const bool is_signed) {
    look_ahead(r);
    r->group = group;
    r->factor = dot_factor(scales, byte, is_signed);
    if (r->purpose == UNPACK) r->to->factors[group] = r->factor;
}

/* Takes each step of the group in order. */
INLINE void put_levels(reader *r, const int step, words levels) {
    const int at = r->group * (r->f.group / 4) + step;
    if (is_full(r->f) && FULL_CENTRE != 0) levels = words_xor(levels, words_all(0x80808080));
    if (r->purpose == UNPACK) r->to->levels[at] = levels;
    EACH(t, r->rows) {
        const words four = words_repeat(r->x[t]->levels + 4 * at);
        r->partial[t] = add_step(r->f, r->partial[t], levels, four, r->x[t], r->group, step);
        r->total[t] = end_step(r->f, r->total[t], r->partial[t], r->factor, step);
    }
}

/* Group g's minimum is `scale` times byte g % 4 of bytes[g / 4]. */
INLINE void put_minimums(reader *r, const words *bytes, vec scale) {
    words own[SPAN / 32], *pairs = r->purpose == UNPACK ? r->to->minimums : own;
    EACH(i, SPAN / r->f.group / 2)
        pairs[i] = bytes_pick(bytes[i / 2], i % 2 ? 0x80038002 : 0x80018000);
    scale = vec_sub(vec_all(0), scale);
    if (r->purpose == UNPACK) r->to->minimum_scale = scale;
    EACH(t, r->rows) r->sum[t] = add_minimums(r->f, r->sum[t], pairs, scale, r->x[t]);
}

/* What is added to every weight of a small block. */
INLINE void put_shift(reader *r, vec shift) {
    if (r->purpose == UNPACK) r->to->shifts[r->block] = shift;
    EACH(t, r->rows) r->sum[t] = add_shift(r->sum[t], shift, r->x[t], r->block);
}

/* Around a type's function, which returns the block's scale. */

INLINE void begin_block(reader *r) {
    EACH(t, r->rows) r->total[t] = words_all(0);
    if (r->f.block == SPAN) return;
    look_ahead(r);
    r->group = r->block;
}

INLINE void end_block(reader *r, vec scale) {
    if (r->purpose == UNPACK)
        *(r->f.block == SPAN ? &r->to->scale : r->to->scales + r->block) = scale;
    EACH(t, r->rows) r->sum[t] = add_block(r->sum[t], r->total[t], scale, r->x[t], r->block);
    if (r->purpose == INTERLEAVE) r->copy += r->block_bytes * LANES;
    r->from.at += r->block_bytes * (r->interleaved ? LANES : 1);
}

#endif
