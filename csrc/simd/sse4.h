/* SSE4.1, for x86 CPUs from 2008 on. The comments here hold for every instruction set. */
#include <smmintrin.h>

#include "x86.h"

enum { LANES = 4, REGISTERS = 16, HAS_FMA = 0 };
typedef __m128 vec;

INLINE vec vec_all(float x) { return _mm_set1_ps(x); }
INLINE vec vec_load(const float *p) { return _mm_loadu_ps(p); }
INLINE void vec_store(float *p, vec x) { _mm_storeu_ps(p, x); }
INLINE vec vec_add(vec a, vec b) { return _mm_add_ps(a, b); }
INLINE vec vec_sub(vec a, vec b) { return _mm_sub_ps(a, b); }
INLINE vec vec_mul(vec a, vec b) { return _mm_mul_ps(a, b); }
INLINE vec vec_div(vec a, vec b) { return _mm_div_ps(a, b); }
INLINE vec vec_fma(vec a, vec b, vec c) { return _mm_add_ps(_mm_mul_ps(a, b), c); }
INLINE vec vec_accumulate(vec sum, vec a, vec b) { return vec_fma(a, b, sum); }

/* These two give NaN where b is NaN. */
INLINE vec vec_max(vec a, vec b) { return _mm_max_ps(a, b); }
INLINE vec vec_min(vec a, vec b) { return _mm_min_ps(a, b); }

INLINE vec in_register(vec x) {
    PIN(x);
    return x;
}

/* Loads from the cache, at any alignment. */
INLINE vec vec_load_f32(const char *p) { return _mm_castsi128_ps(load_16_bytes(p)); }

INLINE vec vec_load_bf16(const char *p) {
    return _mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), load_8_bytes(p)));
}

/* Without F16C. The fields move to a float's with the exponent at its top, so that infinity and NaN
 * stay what they are, and a multiplication brings the rest down. That gives a denormal a leading 1
 * which it does not have; only then is 2x - 2^-14 the smaller, and it is the true value. */
INLINE vec from_high_halves(vec high) {
    const vec sign = _mm_and_ps(high, vec_all(-0.0f));
    const __m128i fields = _mm_srli_epi32(_mm_castps_si128(high), 3);
    const __m128i raised = _mm_or_si128(fields, _mm_set1_epi32(0x70000000));
    const vec x = vec_mul(_mm_castsi128_ps(raised), vec_all(0x1p-112f));
    return _mm_or_ps(sign, vec_min(x, vec_sub(vec_add(x, x), vec_all(0x1p-14f))));
}

INLINE vec vec_load_f16(const char *p) { return from_high_halves(vec_load_bf16(p)); }

INLINE vec vec_load_i8(const char *p) {
    return _mm_cvtepi32_ps(_mm_cvtepi8_epi32(_mm_cvtsi32_si128(load_4_bytes(p))));
}

/* x, with 0 in the lanes where test < limit. */
INLINE vec vec_zero_below(vec x, vec test, vec limit) {
    return _mm_andnot_ps(_mm_cmplt_ps(test, limit), x);
}

INLINE vec vec_low_bits_as_exponent(vec x) {
    return _mm_castsi128_ps(_mm_slli_epi32(_mm_castps_si128(x), 23));
}

INLINE float vec_largest(vec x) { return largest_of_4(x); }
INLINE float vec_sum(vec x) { return sum_of_4(x); }

/* out[0..3] = the sums of a, b, c and d. */
INLINE void vec_store_sums(float *out, vec a, vec b, vec c, vec d) {
    vec_store(out, _mm_hadd_ps(_mm_hadd_ps(a, b), _mm_hadd_ps(c, d)));
}

/* The rest is for instruction sets that multiply 16-bit integers faster than floats. Each lane of
 * `pairs` holds two of those, and each of `ints` one of 32 bits. */
#define HAS_INTEGERS 1
typedef __m128i pairs;
DECLARE_INTS(__m128i);

INLINE pairs pairs_load(const float *p) { return load_16_bytes((const char *)p); }
INLINE pairs pairs_all(const float *p) { return _mm_set1_epi32(load_4_bytes(p)); }
INLINE void pairs_store(float *p, pairs x) { _mm_storeu_si128((__m128i *)p, x); }

/* From 2 * LANES signed bytes. */
INLINE pairs pairs_widen(const char *p) { return _mm_cvtepi8_epi16(load_8_bytes(p)); }

/* From LANES signed bytes of each. */
INLINE pairs pairs_interleave(const char *a, const char *b) {
    return _mm_cvtepi8_epi16(
        _mm_unpacklo_epi8(_mm_cvtsi32_si128(load_4_bytes(a)), _mm_cvtsi32_si128(load_4_bytes(b))));
}

INLINE pairs pairs_of_low_bits(vec a, vec b) {
    return _mm_blend_epi16(_mm_castps_si128(a), _mm_slli_epi32(_mm_castps_si128(b), 16), 0xAA);
}

/* In each lane, the sum of the two products. */
INLINE ints pairs_dot(pairs a, pairs b) { return AS(ints, _mm_madd_epi16(a, b)); }

INLINE ints ints_add(ints a, ints b) {
    ints sum = AS(ints, _mm_add_epi32(AS(pairs, a), AS(pairs, b)));
    PIN(sum);
    return sum;
}

INLINE vec ints_to_vec(ints x) { return _mm_cvtepi32_ps(AS(pairs, x)); }

/* What x86_words.h needs. A quarter is 16 bytes, of which the widest vector has four. */
typedef __m128i words;
#define W(name) _mm_##name
#define BITS(name) _mm_##name##_si128
#define REPEATED_QUARTERS(...) _mm_setr_epi32(__VA_ARGS__)

INLINE words load_quarters(const char *p, int64_t stride) { return (void)stride, load_16_bytes(p); }
INLINE words in_each_quarter(__m128i x) { return x; }
INLINE words undo_packing_order(words x) { return x; }
INLINE words with_signs_of(words x, words signs) { return _mm_sign_epi8(x, signs); }

#include "x86_words.h"

INLINE words words_gather(const char *p, const int64_t offsets[LANES]) {
    return gather_4_words(p, offsets);
}

INLINE vec words_as_vec(words x) { return _mm_castsi128_ps(x); }
INLINE vec halves_to_vec(words x) { return from_high_halves(words_as_vec(words_left(x, 16))); }

INLINE words bytes_test(words x, uint32_t bits, uint8_t value) {
    const words set = _mm_cmpeq_epi8(words_and(x, words_all(bits)), words_all(bits));
    return words_and(set, _mm_set1_epi8((char)value));
}
