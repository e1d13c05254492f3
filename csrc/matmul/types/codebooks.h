/* The IQ2 and IQ3 types. After an f16, each holds indices into a codebook of sizes, a sign for each
 * value, and nibbles n for scales of 2n + 1.
 *
 * A codebook has a word for each entry. It holds the rank of each value's size among the type's
 * sizes: four in the low nibbles, and for IQ2 four more in the high ones. */

/* Levels by rank, and then the same with a minus sign. */
#define SIGNED_LEVELS(centre, a, b, c, d, e, f, g, h)                           \
    {                                                                           \
        centre + a, centre + b, centre + c, centre + d, centre + e, centre + f, \
        centre + g, centre + h, centre - a, centre - b, centre - c, centre - d, \
        centre - e, centre - f, centre - g, centre - h}

static const uint8_t iq2_levels[16] = SIGNED_LEVELS(43, 8, 25, 43, 0, 0, 0, 0, 0);
static const uint8_t iq3_xxs_levels[16] = SIGNED_LEVELS(62, 4, 12, 20, 28, 36, 44, 52, 62);
static const uint8_t iq3_s_levels[16] = SIGNED_LEVELS(15, 1, 3, 5, 7, 9, 11, 13, 15);

INLINE words bits_of(words x, int from, const int width) {
    return words_and(words_right(x, from), words_all((1u << width) - 1));
}

INLINE words look_up_entries(const reader *r, words indices) {
    uint32_t lanes[LANES];
    int64_t offsets[LANES];
    words_store(lanes, indices);
    FROM_MEMORY(lanes);
    EACH(i, LANES) offsets[i] = 4 * (int64_t)lanes[i];
    return words_gather((const char *)r->from.codebook, offsets);
}

/* Each byte has seven signs. The eighth makes the number of minus signs even. */
INLINE words with_parity(words signs) {
    static const uint8_t odd[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return words_or(signs, bytes_look_up(odd, nibbles(words_xor(signs, words_right(signs, 4)), 0)));
}

/* From the four runs of seven bits at the bottom of each word. */
INLINE words spread_signs(words packed) {
    words signs = words_and(packed, words_all(0x7F));
    EACH(i, 3)
        signs = words_or(signs, words_and(words_left(packed, i + 1), words_all(0x7F00u << 8 * i)));
    return with_parity(signs);
}

/* The n-th 32 values of the block: eight vectors of ranks, a byte of signs for each two, and the
 * nibbles of two scales at the bottom of `scales`. */
INLINE void put_entries(reader *r, int n, const words ranks[8], words signs, words scales,
                        const uint8_t *levels) {
    EACH(half, 2) {
        const words scale = words_or(bit_field(scales, 4 * half, 4, 1), words_all(1));
        begin_group(r, 2 * n + half, scale, 0, false);
        EACH(i, 4) {
            const words own = bytes_pick(signs, 0x01010101u * (uint32_t)(2 * half + i / 2));
            const words minus = bytes_test(own, i % 2 ? 0x80402010 : 0x08040201, 8);
            put_levels(r, i, bytes_look_up(levels, words_or(ranks[4 * half + i], minus)));
        }
    }
}

INLINE void look_up_eight(const reader *r, words indices, words ranks[2]) {
    const words entries = look_up_entries(r, indices);
    ranks[0] = nibbles(entries, 0), ranks[1] = nibbles(entries, 1);
}

/* One nibble as the scale of both groups. */
INLINE words twice(words nibble) { return words_or(nibble, words_left(nibble, 4)); }

/* For each 32 values, a word of four indices, and one of signs with the scale on top. */
INLINE vec read_iq2_xxs(reader *r) {
    words packed[16];
    EACH(i, 2) read_words(r, 2 + 32 * i, packed + 8 * i, 8);
    for (int n = 0; n < 8; n++) {
        words ranks[8];
        const words rest = packed[2 * n + 1];
        EACH(i, 4) look_up_eight(r, bits_of(packed[2 * n], 8 * i, 8), ranks + 2 * i);
        put_entries(r, n, ranks, spread_signs(rest), twice(words_right(rest, 28)), iq2_levels);
    }
    return vec_mul(read_half(r, 0), vec_all(0.125f));
}

/* For each 8 values, nine bits of index under seven signs. Then the scales. */
INLINE vec read_iq2_xs(reader *r) {
    words packed[16];
    EACH(i, 2) read_words(r, 2 + 32 * i, packed + 8 * i, 8);
    const words scales[2] = {read_field(r, 66, 4), read_field(r, 70, 4)};
    for (int n = 0; n < 8; n++) {
        words ranks[8];
        const words *own = packed + 2 * n;
        EACH(i, 4) look_up_eight(r, bits_of(own[i / 2], 16 * (i % 2), 9), ranks + 2 * i);
        const words tops = words_or(bytes_pick(own[0], 0x80800301), bytes_pick(own[1], 0x03018080));
        put_entries(r, n, ranks, with_parity(bit_field(tops, 1, 7, 0)),
                    words_right(scales[n / 4], 8 * (n % 4)), iq2_levels);
    }
    return vec_mul(read_half(r, 0), vec_all(0.125f));
}

/* 32 low bytes of indices, 32 bytes of signs, two high bits for each index, and the scales. */
INLINE vec read_iq2_s(reader *r) {
    words low[8], signs[8], tail[4];
    read_words(r, 2, low, 8), read_words(r, 34, signs, 8), read_words(r, 66, tail, 4);
    for (int n = 0; n < 8; n++) {
        words ranks[8];
        const words high = words_right(tail[n / 4], 8 * (n % 4));
        EACH(i, 4) {
            const words index =
                words_or(bits_of(low[n], 8 * i, 8), words_left(bits_of(high, 2 * i, 2), 8));
            look_up_eight(r, index, ranks + 2 * i);
        }
        put_entries(r, n, ranks, signs[n], words_right(tail[2 + n / 4], 8 * (n % 4)), iq2_levels);
    }
    return vec_mul(read_half(r, 0), vec_all(0.125f));
}

/* 64 indices. Then for each 32 values, a word of signs with the scale on top. */
INLINE vec read_iq3_xxs(reader *r) {
    words indices[16], rest[8];
    EACH(i, 2) read_words(r, 2 + 32 * i, indices + 8 * i, 8);
    read_words(r, 66, rest, 8);
    for (int n = 0; n < 8; n++) {
        words ranks[8];
        EACH(i, 8) ranks[i] = look_up_entries(r, bits_of(indices[2 * n + i / 4], 8 * (i % 4), 8));
        put_entries(r, n, ranks, spread_signs(rest[n]), twice(words_right(rest[n], 28)),
                    iq3_xxs_levels);
    }
    return vec_mul(read_half(r, 0), vec_all(0.25f));
}

/* 64 low bytes of indices, a high bit for each, 32 bytes of signs, and a scale for each 32 values.
 */
INLINE vec read_iq3_s(reader *r) {
    words low[16], signs[8];
    EACH(i, 2) read_words(r, 2 + 32 * i, low + 8 * i, 8);
    read_words(r, 74, signs, 8);
    const words highs[2] = {read_field(r, 66, 4), read_field(r, 70, 4)},
                scales = read_field(r, 106, 4);
    for (int n = 0; n < 8; n++) {
        words ranks[8];
        const words high = words_right(highs[n / 4], 8 * (n % 4));
        EACH(i, 8) {
            const words ninth = words_and(words_left(high, 8 - i), words_all(256));
            ranks[i] =
                look_up_entries(r, words_or(bits_of(low[2 * n + i / 4], 8 * (i % 4), 8), ninth));
        }
        put_entries(r, n, ranks, signs[n], twice(bits_of(scales, 4 * n, 4)), iq3_s_levels);
    }
    return read_half(r, 0);
}
