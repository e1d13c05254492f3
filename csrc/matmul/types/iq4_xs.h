/* IQ4_XS: an f16; two high bits, then a nibble, for each of eight scales, with 32 added; and for
 * each group the nibbles of IQ4_NL. */

INLINE vec read_iq4_xs(reader *r) {
    const words first = read_field(r, 0, 4);
    words high = words_right(first, 16), low = read_field(r, 4, 4);
    for (int g = 0; g < 8; g++, high = words_right(high, 2), low = words_right(low, 4)) {
        const words raised = words_or(nibbles(low, 0), bit_field(high, 0, 2, 4));
        begin_group(r, g, bytes_add(raised, words_all(0xE0)), 0, true);
        read_nibbles(r, 8 + 16 * g, eke_non_linear_levels);
    }
    return halves_to_vec(first);
}
