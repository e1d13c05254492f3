/* The operations on words that are the same at every x86 width; scalar.h says what each must do.
 * The includer defines `words`, and W and BITS, which name its intrinsics. */

INLINE words words_all(uint32_t x) { return W(set1_epi32)((int)x); }
INLINE words words_load(const void *p) { return BITS(loadu)((const words *)p); }
INLINE void words_store(void *p, words x) { BITS(storeu)((words *)p, x); }
INLINE words words_repeat(const void *p) { return W(set1_epi32)(load_4_bytes(p)); }
INLINE words words_and(words a, words b) { return BITS (and)(a, b); }
INLINE words words_or(words a, words b) { return BITS(or)(a, b); }
INLINE words words_xor(words a, words b) { return BITS(xor)(a, b); }
INLINE words words_add(words a, words b) { return W(add_epi32)(a, b); }
INLINE words words_left(words x, int bits) { return W(slli_epi32)(x, bits); }
INLINE words words_right(words x, int bits) { return W(srli_epi32)(x, bits); }
INLINE vec words_to_vec(words x) { return W(cvtepi32_ps)(x); }
INLINE words bytes_add(words a, words b) { return W(add_epi8)(a, b); }

INLINE void words_transpose(words out[4], const char *p, int64_t stride) {
    words rows[4];
    EACH(i, 4) rows[i] = load_quarters(p + i * stride, 4 * stride);
    const words a = W(unpacklo_epi32)(rows[0], rows[1]), b = W(unpacklo_epi32)(rows[2], rows[3]);
    const words c = W(unpackhi_epi32)(rows[0], rows[1]), d = W(unpackhi_epi32)(rows[2], rows[3]);
    out[0] = W(unpacklo_epi64)(a, b), out[1] = W(unpackhi_epi64)(a, b);
    out[2] = W(unpacklo_epi64)(c, d), out[3] = W(unpackhi_epi64)(c, d);
}

INLINE words halves_dot(words sum, words a, words b) { return words_add(sum, W(madd_epi16)(a, b)); }

INLINE words bytes_round(const vec x[4]) {
    const words low = W(packs_epi32)(W(cvtps_epi32)(x[0]), W(cvtps_epi32)(x[1]));
    const words high = W(packs_epi32)(W(cvtps_epi32)(x[2]), W(cvtps_epi32)(x[3]));
    return undo_packing_order(W(packs_epi16)(low, high));
}

INLINE words bytes_look_up(const void *table, words x) {
    return W(shuffle_epi8)(in_each_quarter(load_16_bytes(table)), x);
}

INLINE words bytes_pick(words x, uint32_t pattern) {
    const uint32_t next = 0x04040404;
#define OWN_LANES \
    (int)pattern, (int)(pattern + next), (int)(pattern + 2 * next), (int)(pattern + 3 * next)
    return W(shuffle_epi8)(x, REPEATED_QUARTERS(OWN_LANES));
#undef OWN_LANES
}

typedef words partial;

INLINE partial dot_start(words start) { return start; }

#ifdef VNNI
enum { DOT_BITS = 32, FULL_CENTRE = 128 };

/* With the intrinsic, GCC copies every accumulator before and after. */
INLINE partial dot_add(partial sum, words levels, words x) {
#if defined(__GNUC__) && !defined(EKE_EMULATED)
    __asm__(VNNI_ENCODING "vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(levels), "v"(x));
    return sum;
#else
    return VNNI(sum, levels, x);
#endif
}

INLINE partial dot_first(words levels, words x) { return dot_add(words_all(0), levels, x); }
INLINE partial dot_full(words levels, words x) { return dot_first(levels, x); }
INLINE words dot_total(partial sum) { return sum; }

INLINE words dot_factor(words x, int byte, bool is_signed) {
    return is_signed ? W(srai_epi32)(words_left(x, 24 - 8 * byte), 24)
                     : bytes_pick(x, 0x80808000 + (uint32_t)byte);
}

INLINE words dot_scale(words total, partial sum, words factor) {
    total = words_add(total, W(mullo_epi32)(sum, factor));
    PIN(total);
    return total;
}
#else
enum { DOT_BITS = 16, FULL_CENTRE = 0 };

INLINE partial dot_first(words levels, words x) { return W(maddubs_epi16)(levels, x); }

INLINE partial dot_add(partial sum, words levels, words x) {
    sum = W(add_epi16)(sum, dot_first(levels, x));
    PIN(sum);
    return sum;
}

INLINE partial dot_full(words levels, words x) {
    return dot_first(W(abs_epi8)(levels), with_signs_of(x, levels));
}

INLINE words dot_total(partial sum) { return W(madd_epi16)(sum, W(set1_epi16)(1)); }

INLINE words dot_factor(words x, int byte, bool is_signed) {
    const uint32_t both = 0x00010001 * (uint32_t)byte;
    return is_signed ? W(srai_epi16)(bytes_pick(x, both << 8 | 0x00800080), 8)
                     : bytes_pick(x, both | 0x80008000);
}

INLINE words dot_scale(words total, partial sum, words factor) {
    total = halves_dot(total, sum, factor);
    PIN(total);
    return total;
}
#endif
