/* Everything that the vector algorithm needs from an instruction set. */
#include <immintrin.h>
#include <string.h>

#include "inline.h"

enum { LANES = 8 };
typedef __m256 vec;

INLINE vec vec_all(float x) { return _mm256_set1_ps(x); }
INLINE vec vec_load(const float *p) { return _mm256_loadu_ps(p); }
INLINE void vec_store(float *p, vec x) { _mm256_storeu_ps(p, x); }
INLINE vec vec_add(vec a, vec b) { return _mm256_add_ps(a, b); }
INLINE vec vec_sub(vec a, vec b) { return _mm256_sub_ps(a, b); }
INLINE vec vec_mul(vec a, vec b) { return _mm256_mul_ps(a, b); }
INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE void prefetch(const char *p) { _mm_prefetch(p, _MM_HINT_T1); }

INLINE vec vec_load_f16(const char *p) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)p));
}

INLINE vec vec_load_i8(const char *p) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)p)));
}

INLINE vec vec_all_f16(const void *p) {
    short bits;
    memcpy(&bits, p, sizeof bits);
    return _mm256_cvtph_ps(_mm_set1_epi16(bits));
}

INLINE float vec_first(vec x) { return _mm_cvtss_f32(_mm256_castps256_ps128(x)); }

/* x, with 0 in the lanes where test < limit. */
INLINE vec vec_zero_below(vec x, vec test, vec limit) {
    return _mm256_andnot_ps(_mm256_cmp_ps(test, limit, _CMP_LT_OQ), x);
}

/* x * 2^n, for a small integer n held in the low bits of each lane. */
INLINE vec vec_add_exponent(vec x, vec n) {
    const __m256i shifted = _mm256_slli_epi32(_mm256_castps_si256(n), 23);
    return _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(x), shifted));
}

/* The largest lane, in every lane. */
INLINE vec vec_spread_max(vec x) {
    x = _mm256_max_ps(x, _mm256_permute2f128_ps(x, x, 1));
    x = _mm256_max_ps(x, _mm256_permute_ps(x, 0x4E));
    return _mm256_max_ps(x, _mm256_permute_ps(x, 0xB1));
}

INLINE float vec_sum(vec x) {
    x = _mm256_add_ps(x, _mm256_permute2f128_ps(x, x, 1));
    x = _mm256_add_ps(x, _mm256_permute_ps(x, 0x4E));
    return vec_first(_mm256_add_ps(x, _mm256_permute_ps(x, 0xB1)));
}

/* out[0..3] = the sums of a, b, c and d. */
INLINE void vec_store_sums(float *out, vec a, vec b, vec c, vec d) {
    const vec ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
    const vec cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
    const vec x = _mm256_add_ps(_mm256_shuffle_ps(ab, cd, 0x44), _mm256_shuffle_ps(ab, cd, 0xEE));
    _mm_storeu_ps(out, _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1)));
}
