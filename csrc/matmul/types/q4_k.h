/* Q4_K and Q5_K: f16 scales for the scales and the minimums, then 12 bytes with 6 bits of each for
 * eight groups. Q5_K then has each level's fifth bit: bit g of byte i is for value i of group g.
 * Each 32 bytes of the rest hold two groups, one in the low nibbles and one in the high. */

INLINE vec read_nibbles_and_minimums(reader *r, const bool fifth_bit) {
    words head[4], scales[2], minimums[2], fifth[8];
    read_words(r, 0, head, 4);
    scales[0] = bit_field(head[1], 0, 6, 0);
    scales[1] = words_or(nibbles(head[3], 0), bit_field(head[1], 6, 2, 4));
    minimums[0] = bit_field(head[2], 0, 6, 0);
    minimums[1] = words_or(nibbles(head[3], 1), bit_field(head[2], 6, 2, 4));
    put_minimums(r, minimums, halves_to_vec(words_right(head[0], 16)));
    if (fifth_bit) read_words(r, 16, fifth, 8);
    for (int half = 0; half < 2; half++) {
        EACH(pair, 2) {
            words packed[8];
            read_words(r, (fifth_bit ? 48 : 16) + 64 * half + 32 * pair, packed, 8);
            EACH(which, 2) {
                const int g = 2 * pair + which;
                begin_group(r, 4 * half + g, scales[half], g, false);
                EACH(i, 8) {
                    const words low = nibbles(packed[i], which);
                    put_levels(r, i, fifth_bit ? words_or(low, bit_field(fifth[i], g, 1, 4)) : low);
                }
            }
        }
        if (fifth_bit)
            EACH(i, 8) fifth[i] = words_right(fifth[i], 4);
    }
    return halves_to_vec(head[0]);
}

INLINE vec read_q4_k(reader *r) { return read_nibbles_and_minimums(r, false); }
INLINE vec read_q5_k(reader *r) { return read_nibbles_and_minimums(r, true); }
