/* The 256-bit operations on floats that AVX and AVX2 share. */
#ifndef EKE_EMULATED
#include <immintrin.h>
#endif

#include "x86.h"

enum { LANES = 8, REGISTERS = 16 };
typedef __m256 vec;

INLINE vec vec_all(float x) { return _mm256_set1_ps(x); }
INLINE vec vec_load(const float *p) { return _mm256_loadu_ps(p); }
INLINE void vec_store(float *p, vec x) { _mm256_storeu_ps(p, x); }
INLINE vec vec_add(vec a, vec b) { return _mm256_add_ps(a, b); }
INLINE vec vec_sub(vec a, vec b) { return _mm256_sub_ps(a, b); }
INLINE vec vec_mul(vec a, vec b) { return _mm256_mul_ps(a, b); }
INLINE vec vec_div(vec a, vec b) { return _mm256_div_ps(a, b); }
INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec vec_min(vec a, vec b) { return _mm256_min_ps(a, b); }

INLINE vec in_register(vec x) {
    PIN(x);
    return x;
}

INLINE vec vec_load_f32(const char *p) {
    return _mm256_castsi256_ps(_mm256_loadu_si256((const __m256i *)p));
}

INLINE vec vec_load_f16(const char *p) { return _mm256_cvtph_ps(load_16_bytes(p)); }

INLINE vec vec_zero_below(vec x, vec test, vec limit) {
    return _mm256_andnot_ps(_mm256_cmp_ps(test, limit, _CMP_LT_OQ), x);
}

INLINE __m128 low_half(vec x) { return _mm256_castps256_ps128(x); }
INLINE __m128 high_half(vec x) { return _mm256_extractf128_ps(x, 1); }
INLINE float vec_largest(vec x) { return largest_of_4(_mm_max_ps(low_half(x), high_half(x))); }
INLINE float vec_sum(vec x) { return sum_of_4(_mm_add_ps(low_half(x), high_half(x))); }

INLINE void vec_store_sums(float *out, vec a, vec b, vec c, vec d) {
    const vec ab = vec_add(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
    const vec cd = vec_add(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
    const vec x = vec_add(_mm256_shuffle_ps(ab, cd, 0x44), _mm256_shuffle_ps(ab, cd, 0xEE));
    _mm_storeu_ps(out, _mm_add_ps(low_half(x), high_half(x)));
}
