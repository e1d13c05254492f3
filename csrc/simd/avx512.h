/* AVX-512 F, DQ, BW and VL, as on Skylake-X, and with EKE_VNNI as on Ice Lake and Zen 4. */
#ifndef EKE_EMULATED
#include <immintrin.h>
#endif

#include "x86.h"

enum { LANES = 16, REGISTERS = 32, HAS_FMA = 1 };
typedef __m512 vec;

INLINE __m256i load_32_bytes(const char *p) { return _mm256_loadu_si256((const __m256i *)p); }

INLINE vec vec_all(float x) { return _mm512_set1_ps(x); }
INLINE vec vec_load(const float *p) { return _mm512_loadu_ps(p); }
INLINE void vec_store(float *p, vec x) { _mm512_storeu_ps(p, x); }
INLINE vec vec_add(vec a, vec b) { return _mm512_add_ps(a, b); }
INLINE vec vec_sub(vec a, vec b) { return _mm512_sub_ps(a, b); }
INLINE vec vec_mul(vec a, vec b) { return _mm512_mul_ps(a, b); }
INLINE vec vec_div(vec a, vec b) { return _mm512_div_ps(a, b); }
INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec vec_accumulate(vec sum, vec a, vec b) { return vec_fma(a, b, sum); }
INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec vec_min(vec a, vec b) { return _mm512_min_ps(a, b); }

INLINE vec in_register(vec x) {
    PIN(x);
    return x;
}

INLINE vec vec_load_f32(const char *p) { return _mm512_castsi512_ps(_mm512_loadu_si512(p)); }
INLINE vec vec_load_f16(const char *p) { return _mm512_cvtph_ps(load_32_bytes(p)); }

INLINE vec vec_load_bf16(const char *p) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_32_bytes(p)), 16));
}

INLINE vec vec_load_i8(const char *p) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_16_bytes(p)));
}

INLINE vec vec_zero_below(vec x, vec test, vec limit) {
    return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(test, limit, _CMP_NLT_UQ), x);
}

INLINE vec vec_low_bits_as_exponent(vec x) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23));
}

#define FOLD_QUARTERS(operation, x)                                               \
    operation(operation(_mm512_castps512_ps128(x), _mm512_extractf32x4_ps(x, 1)), \
              operation(_mm512_extractf32x4_ps(x, 2), _mm512_extractf32x4_ps(x, 3)))

INLINE float vec_largest(vec x) { return largest_of_4(FOLD_QUARTERS(_mm_max_ps, x)); }
INLINE float vec_sum(vec x) { return sum_of_4(FOLD_QUARTERS(_mm_add_ps, x)); }

INLINE void vec_store_sums(float *out, vec a, vec b, vec c, vec d) {
    const vec ab = vec_add(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
    const vec cd = vec_add(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
    const vec x = vec_add(_mm512_shuffle_ps(ab, cd, 0x44), _mm512_shuffle_ps(ab, cd, 0xEE));
    _mm_storeu_ps(out, FOLD_QUARTERS(_mm_add_ps, x));
}

#define HAS_INTEGERS 1
typedef __m512i pairs;
DECLARE_INTS(__m512i);

INLINE pairs pairs_load(const float *p) { return _mm512_loadu_si512(p); }
INLINE pairs pairs_all(const float *p) { return _mm512_set1_epi32(load_4_bytes(p)); }
INLINE void pairs_store(float *p, pairs x) { _mm512_storeu_si512(p, x); }
INLINE pairs pairs_widen(const char *p) { return _mm512_cvtepi8_epi16(load_32_bytes(p)); }

INLINE pairs pairs_interleave(const char *a, const char *b) {
    const __m128i x = load_16_bytes(a), y = load_16_bytes(b);
    const __m256i low = _mm256_castsi128_si256(_mm_unpacklo_epi8(x, y));
    return _mm512_cvtepi8_epi16(_mm256_inserti128_si256(low, _mm_unpackhi_epi8(x, y), 1));
}

INLINE pairs pairs_of_low_bits(vec a, vec b) {
    const pairs high = _mm512_slli_epi32(_mm512_castps_si512(b), 16);
    return _mm512_mask_blend_epi16(0xAAAAAAAA, _mm512_castps_si512(a), high);
}

INLINE ints pairs_dot(pairs a, pairs b) { return AS(ints, _mm512_madd_epi16(a, b)); }

INLINE ints ints_add(ints a, ints b) {
    ints sum = AS(ints, _mm512_add_epi32(AS(pairs, a), AS(pairs, b)));
    PIN(sum);
    return sum;
}

INLINE vec ints_to_vec(ints x) { return _mm512_cvtepi32_ps(AS(pairs, x)); }

typedef __m512i words;
#define W(name) _mm512_##name
#define BITS(name) _mm512_##name##_si512
#define REPEATED_QUARTERS(...) in_each_quarter(_mm_setr_epi32(__VA_ARGS__))
#ifdef EKE_VNNI
#define VNNI _mm512_dpbusd_epi32
#define VNNI_ENCODING ""
#endif

INLINE words join_4_quarters(__m128i a, __m128i b, __m128i c, __m128i d) {
    const words low = _mm512_castsi256_si512(join_quarters(a, b));
    return _mm512_inserti32x4(_mm512_inserti32x4(low, c, 2), d, 3);
}

INLINE words load_quarters(const char *p, int64_t stride) {
    return join_4_quarters(load_16_bytes(p), load_16_bytes(p + stride),
                           load_16_bytes(p + 2 * stride), load_16_bytes(p + 3 * stride));
}

INLINE words in_each_quarter(__m128i x) { return _mm512_broadcast_i32x4(x); }

INLINE words with_signs_of(words x, words signs) {
    return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), x);
}

INLINE words undo_packing_order(words x) {
    const words order = _mm512_set_epi32(15, 11, 7, 3, 14, 10, 6, 2, 13, 9, 5, 1, 12, 8, 4, 0);
    return _mm512_permutexvar_epi32(order, x);
}

#include "x86_words.h"

INLINE words words_gather(const char *p, const int64_t offsets[LANES]) {
    return join_4_quarters(gather_4_words(p, offsets), gather_4_words(p, offsets + 4),
                           gather_4_words(p, offsets + 8), gather_4_words(p, offsets + 12));
}

INLINE vec words_as_vec(words x) { return _mm512_castsi512_ps(x); }
INLINE vec halves_to_vec(words x) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(x)); }

INLINE words bytes_test(words x, uint32_t bits, uint8_t value) {
    return _mm512_maskz_mov_epi8(_mm512_test_epi8_mask(x, words_all(bits)),
                                 _mm512_set1_epi8((char)value));
}
