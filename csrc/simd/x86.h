/* What the x86 instruction sets share. sse4.h says what each operation must do. */
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "../core/inline.h"

/* GCC would move the intrinsic to the top of its loop, where the prefetches come in one burst. */
INLINE void prefetch(const char *p) {
#ifdef __GNUC__
    __asm__ volatile("prefetcht1 %0" : : "m"(*p));
#else
    _mm_prefetch(p, _MM_HINT_T1);
#endif
}

INLINE __m128i load_16_bytes(const char *p) { return _mm_loadu_si128((const __m128i *)p); }
INLINE __m128i load_8_bytes(const char *p) { return _mm_loadl_epi64((const __m128i *)p); }

INLINE int32_t load_4_bytes(const void *p) {
    int32_t bits;
    memcpy(&bits, p, sizeof bits);
    return bits;
}

INLINE __m128i gather_4_words(const char *p, const int64_t offsets[4]) {
    return _mm_setr_epi32(load_4_bytes(p + offsets[0]), load_4_bytes(p + offsets[1]),
                          load_4_bytes(p + offsets[2]), load_4_bytes(p + offsets[3]));
}

INLINE float largest_of_4(__m128 x) {
    x = _mm_max_ps(x, _mm_movehl_ps(x, x));
    return _mm_cvtss_f32(_mm_max_ps(x, _mm_shuffle_ps(x, x, 1)));
}

INLINE float sum_of_4(__m128 x) {
    x = _mm_add_ps(x, _mm_movehl_ps(x, x));
    return _mm_cvtss_f32(_mm_add_ps(x, _mm_shuffle_ps(x, x, 1)));
}

/* Keeps a value in one register at this point. Left alone, compilers reload an operand for each
 * use, or reorder a chain of integer sums and spill the terms. GCC also keeps two copies of an
 * integer accumulator unless its type has 32-bit lanes. */
#if defined(__GNUC__) && !defined(EKE_EMULATED)
#define PIN(x) __asm__("" : "+v"(x))
#define DECLARE_INTS(like) typedef int32_t ints __attribute__((vector_size(sizeof(like))))
#define AS(type, x) ((type)(x))
#else
#define PIN(x) (void)(x)
#define DECLARE_INTS(like) typedef like ints
#define AS(type, x) (x)
#endif

/* unpack_levels writes a block's 32 levels from its 16 bytes of indices and its fifth bits. */
#define BIT_OF_EACH_BYTE ((int64_t)0x8040201008040201)
#define EACH_BYTE 0x0101010101010101

#if defined(__AVX2__) || defined(EKE_EMULATED)
INLINE __m256i join_quarters(__m128i low, __m128i high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(low), high, 1);
}

typedef __m256i byte_table;

INLINE byte_table load_table(const char *p) {
    return _mm256_broadcastsi128_si256(load_16_bytes(p));
}

INLINE void unpack_levels(char *out, byte_table levels, const char *nibbles, bool fifth_bit,
                          const char *bits) {
    const __m256i halves = _mm256_srlv_epi64(load_table(nibbles), _mm256_set_epi64x(4, 4, 0, 0));
    __m256i x = _mm256_shuffle_epi8(levels, _mm256_and_si256(halves, _mm256_set1_epi8(15)));
    if (fifth_bit) {
        const __m256i source = _mm256_set_epi64x(3 * EACH_BYTE, 2 * EACH_BYTE, EACH_BYTE, 0);
        const __m256i bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(load_4_bytes(bits)), source);
        const __m256i bit = _mm256_set1_epi64x(BIT_OF_EACH_BYTE);
        const __m256i set = _mm256_cmpeq_epi8(_mm256_and_si256(bytes, bit), bit);
        x = _mm256_add_epi8(x, _mm256_and_si256(set, _mm256_set1_epi8(16)));
    }
    _mm256_storeu_si256((__m256i *)out, x);
}
#else
typedef __m128i byte_table;

INLINE byte_table load_table(const char *p) { return load_16_bytes(p); }

INLINE void unpack_levels(char *out, byte_table levels, const char *nibbles, bool fifth_bit,
                          const char *bits) {
    const __m128i both = load_16_bytes(nibbles), bit = _mm_set1_epi64x(BIT_OF_EACH_BYTE);
    EACH(half, 2) {
        const __m128i own = half ? _mm_srli_epi16(both, 4) : both;
        __m128i x = _mm_shuffle_epi8(levels, _mm_and_si128(own, _mm_set1_epi8(15)));
        if (fifth_bit) {
            const __m128i source = _mm_set_epi64x((2 * half + 1) * EACH_BYTE, 2 * half * EACH_BYTE);
            const __m128i bytes = _mm_shuffle_epi8(_mm_cvtsi32_si128(load_4_bytes(bits)), source);
            const __m128i set = _mm_cmpeq_epi8(_mm_and_si128(bytes, bit), bit);
            x = _mm_add_epi8(x, _mm_and_si128(set, _mm_set1_epi8(16)));
        }
        _mm_storeu_si128((__m128i *)out + half, x);
    }
}
#endif
