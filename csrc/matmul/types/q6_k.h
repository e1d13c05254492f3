/* Q6_K: 128 bytes of low nibbles, 64 of two high bits, 16 signed scales and an f16. In each half of
 * the block, quarter q has nibble q / 2 of the (q % 2)-th 32 bytes, and bits 2q of the high ones.
 */

INLINE vec read_q6_k(reader *r) {
    words scales[4];
    read_words(r, 192, scales, 4);
    for (int half = 0; half < 2; half++)
        EACH(part, 2) {
            words high[4];
            read_words(r, 128 + 32 * half + 16 * part, high, 4);
            EACH(side, 2) {
                words low[4];
                read_words(r, 64 * half + 32 * side + 16 * part, low, 4);
                EACH(which, 2) {
                    const int quarter = 2 * which + side, g = 2 * quarter + part;
                    begin_group(r, 8 * half + g, scales[2 * half + g / 4], g % 4, true);
                    EACH(i, 4)
                        put_levels(r, i,
                                   words_or(nibbles(low[i], which),
                                            bit_field(high[i], 2 * quarter, 2, 4)));
                }
            }
        }
    return read_half(r, 208);
}
