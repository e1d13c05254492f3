/* AVX with F16C, as on Ivy Bridge and Piledriver. Its integers are only 128 bits wide. */
#include "ymm.h"

enum { HAS_FMA = 0 };
#define HAS_INTEGERS 0

INLINE vec join(__m128i low, __m128i high) {
    return _mm256_castsi256_ps(_mm256_insertf128_si256(_mm256_castsi128_si256(low), high, 1));
}

INLINE vec vec_fma(vec a, vec b, vec c) { return vec_add(vec_mul(a, b), c); }
INLINE vec vec_accumulate(vec sum, vec a, vec b) { return vec_fma(a, b, sum); }

INLINE vec vec_load_bf16(const char *p) {
    const __m128i x = load_16_bytes(p), zero = _mm_setzero_si128();
    return join(_mm_unpacklo_epi16(zero, x), _mm_unpackhi_epi16(zero, x));
}

INLINE vec vec_load_i8(const char *p) {
    const vec levels = join(_mm_cvtepi8_epi32(_mm_cvtsi32_si128(load_4_bytes(p))),
                            _mm_cvtepi8_epi32(_mm_cvtsi32_si128(load_4_bytes(p + 4))));
    return _mm256_cvtepi32_ps(_mm256_castps_si256(levels));
}

INLINE vec vec_low_bits_as_exponent(vec x) {
    return join(_mm_slli_epi32(_mm_castps_si128(low_half(x)), 23),
                _mm_slli_epi32(_mm_castps_si128(high_half(x)), 23));
}
