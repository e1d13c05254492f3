/* Q2_K: a byte for each group with its scale and, above it, its minimum; 64 bytes of levels; and an
 * f16 for each of the two. Quarter q of each half of the block has bits 2q of that half's bytes. */

INLINE vec read_q2_k(reader *r) {
    words both[4], minimums[4];
    read_words(r, 0, both, 4);
    const words halves = read_field(r, 80, 4);
    EACH(i, 4) minimums[i] = nibbles(both[i], 1);
    put_minimums(r, minimums, halves_to_vec(words_right(halves, 16)));
    for (int half = 0; half < 2; half++)
        EACH(part, 2) {
            words packed[4];
            read_words(r, 16 + 32 * half + 16 * part, packed, 4);
            EACH(quarter, 4) {
                const int g = 2 * quarter + part;
                begin_group(r, 8 * half + g, nibbles(both[2 * half + g / 4], 0), g % 4, false);
                EACH(i, 4) put_levels(r, i, bit_field(packed[i], 2 * quarter, 2, 0));
            }
        }
    return halves_to_vec(halves);
}
