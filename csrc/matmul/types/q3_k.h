/* Q3_K: 32 bytes of third bits, where bit n is for the n-th 32 values; 64 bytes as in Q2_K; sixteen
 * scales, as 8 bytes of nibbles and 4 of two high bits, with 32 added; and an f16. */

INLINE vec read_q3_k(reader *r) {
    const words low[2] = {read_field(r, 96, 4), read_field(r, 100, 4)},
                high = read_field(r, 104, 4);
    words scales[4], third[8];
    EACH(i, 4) {
        const words raised = words_or(nibbles(low[i % 2], i / 2), bit_field(high, 2 * i, 2, 4));
        scales[i] = bytes_add(raised, words_all(0xE0E0E0E0));
    }
    read_words(r, 0, third, 8);
    for (int half = 0; half < 2; half++) {
        EACH(part, 2) {
            words packed[4];
            read_words(r, 32 + 32 * half + 16 * part, packed, 4);
            EACH(quarter, 4) {
                const int g = 2 * quarter + part;
                begin_group(r, 8 * half + g, scales[2 * half + g / 4], g % 4, true);
                EACH(i, 4)
                    put_levels(r, i,
                               words_or(bit_field(packed[i], 2 * quarter, 2, 0),
                                        bit_field(third[4 * part + i], quarter, 1, 2)));
            }
        }
        EACH(i, 8) third[i] = words_right(third[i], 4);
    }
    return read_half(r, 108);
}
