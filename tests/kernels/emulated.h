/* AVX-512 from SIMDe, and what Debian's SIMDe lacks of it and of VNNI. Every file gets this first.
 */
#include <string.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

static inline __m512i join(__m256i low, __m256i high) {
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

/* Defines a function on the lanes of its vectors, as arrays a, b, c and out of one type. */
#define BY_LANE(name, vector, type, lane)                                          \
    static inline vector name(vector x, vector y, vector z) {                      \
        enum { COUNT = sizeof x / sizeof(type) };                                  \
        type a[COUNT], b[COUNT], c[COUNT], out[COUNT];                             \
        memcpy(a, &x, sizeof x), memcpy(b, &y, sizeof y), memcpy(c, &z, sizeof z); \
        for (int i = 0; i < COUNT; i++) out[i] = (type)(lane);                     \
        return memcpy(&x, out, sizeof x), x;                                       \
    }

static inline uint32_t dot_of_bytes(uint32_t sum, uint32_t levels, uint32_t x) {
    for (int i = 0; i < 32; i += 8) sum += (uint32_t)((uint8_t)(levels >> i) * (int8_t)(x >> i));
    return sum;
}

BY_LANE(dot_256, __m256i, uint32_t, dot_of_bytes(a[i], b[i], c[i]))
BY_LANE(dot_512, __m512i, uint32_t, dot_of_bytes(a[i], b[i], c[i]))
BY_LANE(signed_right_32, __m512i, int32_t, a[i] >> b[i])

#undef _mm512_dpbusd_epi32
#undef _mm512_srai_epi32
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepi32_epi16
#define _mm256_dpbusd_avx_epi32 dot_256
#define _mm512_dpbusd_epi32 dot_512
#define _mm512_srai_epi32(x, bits) signed_right_32(x, _mm512_set1_epi32(bits), x)
#define _mm512_cvtps_epi32(x)                           \
    join(_mm256_cvtps_epi32(_mm512_castps512_ps256(x)), \
         _mm256_cvtps_epi32(                            \
             _mm256_castsi256_ps(_mm512_extracti64x4_epi64(_mm512_castps_si512(x), 1))))
#define _mm512_cvtepi32_epi16(x) low_halves(x)

static inline __m256i low_halves(__m512i x) {
    uint32_t words[16];
    uint16_t halves[16];
    memcpy(words, &x, sizeof x);
    for (int i = 0; i < 16; i++) halves[i] = (uint16_t)words[i];
    return _mm256_loadu_si256((const __m256i *)halves);
}
