/* AVX-512 from SIMDe, and from two halves the four conversions that Debian's SIMDe lacks. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

static __m512i join(__m256i low, __m256i high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

#define LOW(x) _mm256_castsi256_si128(x)
#define HIGH(x) _mm256_extracti128_si256(x, 1)
#define JOIN_FLOATS(a, b) _mm512_castsi512_ps(join(_mm256_castps_si256(a), _mm256_castps_si256(b)))

#undef _mm512_madd_epi16 /* its alias takes the wrong arguments */
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi32_ps
#define _mm512_cvtph_ps(x) JOIN_FLOATS(_mm256_cvtph_ps(LOW(x)), _mm256_cvtph_ps(HIGH(x)))
#define _mm512_cvtepu16_epi32(x) join(_mm256_cvtepu16_epi32(LOW(x)), _mm256_cvtepu16_epi32(HIGH(x)))
#define _mm512_cvtepi8_epi32(x) \
    join(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)))
#define _mm512_cvtepi32_ps(x)                                        \
    JOIN_FLOATS(_mm256_cvtepi32_ps(_mm512_extracti64x4_epi64(x, 0)), \
                _mm256_cvtepi32_ps(_mm512_extracti64x4_epi64(x, 1)))
