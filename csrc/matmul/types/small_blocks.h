/* The types with blocks of 32 values. Each starts with its scale. Sixteen bytes of nibbles hold the
 * first 16 values in their low halves, and the rest in their high ones. */

/* `table` is NULL, or has the level for each nibble. */
INLINE void put_nibbles(reader *r, const words packed[4], const void *table) {
    EACH(i, 8) {
        const words index = nibbles(packed[i % 4], i / 4);
        put_levels(r, i, table ? bytes_look_up(table, index) : index);
    }
}

INLINE void read_nibbles(reader *r, const int offset, const void *table) {
    words packed[4];
    read_words(r, offset, packed, 4);
    put_nibbles(r, packed, table);
}

INLINE vec read_q4_0(reader *r) {
    read_nibbles(r, 2, NULL);
    return read_half(r, 0);
}

INLINE vec read_iq4_nl(reader *r) {
    read_nibbles(r, 2, eke_non_linear_levels);
    return read_half(r, 0);
}

/* A second f16 is added to every value. */
INLINE vec read_q4_1(reader *r) {
    const words halves = read_field(r, 0, 4);
    read_nibbles(r, 4, NULL);
    put_shift(r, halves_to_vec(words_right(halves, 16)));
    return halves_to_vec(halves);
}

/* A word before the nibbles has each value's fifth bit. */
INLINE vec read_q5_0(reader *r) {
    words packed[4];
    const words fifth = read_field(r, 2, 4);
    read_words(r, 6, packed, 4);
    EACH(i, 8) {
        const words own = bytes_pick(fifth, 0x01010101u * (uint32_t)(i / 2));
        const words high = bytes_test(own, i % 2 ? 0x80402010 : 0x08040201, 16);
        put_levels(r, i, words_or(nibbles(packed[i % 4], i / 4), high));
    }
    return read_half(r, 0);
}

INLINE vec read_q8_0(reader *r) {
    words levels[8];
    read_words(r, 2, levels, 8);
    EACH(i, 8) put_levels(r, i, levels[i]);
    return read_half(r, 0);
}

/* The scale is one byte, a float's exponent. Each nibble is a float of four bits: here twice its
 * value, plus the centre. */
INLINE vec read_mxfp4(reader *r) {
    static const uint8_t levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    const words exponent = words_and(read_field(r, 0, 1), words_all(255));
    read_nibbles(r, 1, levels);
    return vec_mul(words_as_vec(words_left(exponent, 23)), vec_all(0.5f));
}
