/* AVX2 with FMA and F16C, and with EKE_VNNI the dot products of Alder Lake and later. */
#include "ymm.h"

enum { HAS_FMA = 1 };

INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }

/* The inner loops use all 16 registers. Given the choice of which operand to overwrite, and in what
 * order, GCC spills accumulators. */
INLINE vec vec_accumulate(vec sum, vec a, vec b) {
#if defined(__GNUC__) && !defined(EKE_EMULATED)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return vec_fma(a, b, sum);
#endif
}

INLINE vec vec_load_bf16(const char *p) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_16_bytes(p)), 16));
}

INLINE vec vec_load_i8(const char *p) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_8_bytes(p)));
}

INLINE vec vec_low_bits_as_exponent(vec x) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23));
}

#define HAS_INTEGERS 1
typedef __m256i pairs;
DECLARE_INTS(__m256i);

INLINE pairs pairs_load(const float *p) { return _mm256_loadu_si256((const __m256i *)p); }
INLINE pairs pairs_all(const float *p) { return _mm256_set1_epi32(load_4_bytes(p)); }
INLINE void pairs_store(float *p, pairs x) { _mm256_storeu_si256((__m256i *)p, x); }
INLINE pairs pairs_widen(const char *p) { return _mm256_cvtepi8_epi16(load_16_bytes(p)); }

INLINE pairs pairs_interleave(const char *a, const char *b) {
    return _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(load_8_bytes(a), load_8_bytes(b)));
}

INLINE pairs pairs_of_low_bits(vec a, vec b) {
    const pairs high = _mm256_slli_epi32(_mm256_castps_si256(b), 16);
    return _mm256_blend_epi16(_mm256_castps_si256(a), high, 0xAA);
}

INLINE ints pairs_dot(pairs a, pairs b) { return AS(ints, _mm256_madd_epi16(a, b)); }

INLINE ints ints_add(ints a, ints b) {
    ints sum = AS(ints, _mm256_add_epi32(AS(pairs, a), AS(pairs, b)));
    PIN(sum);
    return sum;
}

INLINE vec ints_to_vec(ints x) { return _mm256_cvtepi32_ps(AS(pairs, x)); }

typedef __m256i words;
#define W(name) _mm256_##name
#define BITS(name) _mm256_##name##_si256
#define REPEATED_QUARTERS(...) _mm256_setr_epi32(__VA_ARGS__, __VA_ARGS__)
#ifdef EKE_VNNI
#define VNNI _mm256_dpbusd_avx_epi32
#define VNNI_ENCODING "%{vex%} "
#endif

INLINE words load_quarters(const char *p, int64_t stride) {
    return join_quarters(load_16_bytes(p), load_16_bytes(p + stride));
}

INLINE words in_each_quarter(__m128i x) { return _mm256_broadcastsi128_si256(x); }
INLINE words with_signs_of(words x, words signs) { return _mm256_sign_epi8(x, signs); }

INLINE words undo_packing_order(words x) {
    return _mm256_permutevar8x32_epi32(x, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

#include "x86_words.h"

/* The gather instruction is slower on AMD, and on Intel since its fix for Downfall. */
INLINE words words_gather(const char *p, const int64_t offsets[LANES]) {
    return join_quarters(gather_4_words(p, offsets), gather_4_words(p, offsets + 4));
}

INLINE vec words_as_vec(words x) { return _mm256_castsi256_ps(x); }

INLINE vec halves_to_vec(words x) {
    const words low = words_and(x, words_all(0xFFFF));
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE words bytes_test(words x, uint32_t bits, uint8_t value) {
    const words set = _mm256_cmpeq_epi8(words_and(x, words_all(bits)), words_all(bits));
    return words_and(set, _mm256_set1_epi8((char)value));
}
