/* What one thread can do at best. ceilings.py compiles this for the CPU that it runs on. */
#include <stdint.h>

#if defined(__AVX512F__)
enum { BYTES = 64, CHAINS = 24 };
#elif defined(__AVX__)
enum { BYTES = 32, CHAINS = 12 };
#elif defined(__aarch64__)
enum { BYTES = 16, CHAINS = 24 };
#else
enum { BYTES = 16, CHAINS = 12 };
#endif

typedef float floats __attribute__((vector_size(BYTES)));
typedef uint64_t words __attribute__((vector_size(BYTES), aligned(1)));

volatile float sink = 0.5f; /* keeps the compiler from working the results out, or dropping them */

/* Independent multiply-adds on registers. Returns the floating-point operations done. */
int64_t multiply_add(int64_t rounds) {
    const floats a = (floats){0} + sink, b = (floats){0} + sink;
    floats x[CHAINS];
    for (int i = 0; i < CHAINS; i++) x[i] = a * (float)i;
    for (int64_t round = 0; round < rounds; round++)
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) x[i] = x[i] * a + b;
    for (int i = 1; i < CHAINS; i++) x[0] += x[i];
    sink = x[0][0] > 0 ? 0.5f : 0.25f;
    return rounds * CHAINS * (BYTES / 4) * 2;
}

/* Reads the memory once, as several interleaved streams, prefetching `ahead` bytes unless that is
 * 0. Returns the bytes read. */
int64_t read_memory(const char *memory, int64_t bytes, int64_t streams, int64_t ahead) {
    const int64_t each = bytes / streams / 128 * 128;
    words any = {0};
    for (int64_t at = 0; at < each; at += 128)
        for (int64_t stream = 0; stream < streams; stream++) {
            const char *lines = memory + stream * each + at;
            if (ahead)
                __builtin_prefetch(lines + ahead, 0, 2),
                    __builtin_prefetch(lines + ahead + 64, 0, 2);
            for (int i = 0; i < 128; i += BYTES) any |= *(const words *)(lines + i);
        }
    uint64_t all = 0;
    for (int i = 0; i < BYTES / 8; i++) all |= any[i];
    sink = all ? 0.5f : 0.25f;
    return each * streams;
}

#ifdef __AVX2__
#include <immintrin.h>
#if defined(__AVX512VNNI__)
#define ADD_PRODUCTS(sum, a, b) _mm512_dpbusd_epi32(sum, a, b)
#elif defined(__AVX512BW__)
#define ADD_PRODUCTS(sum, a, b) _mm512_add_epi16(sum, _mm512_maddubs_epi16(a, b))
#else
#define ADD_PRODUCTS(sum, a, b) _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, b))
#endif
typedef long long bytes __attribute__((vector_size(BYTES)));

/* Products of bytes on registers, added up without any scale. Returns how many. */
int64_t multiply_bytes(int64_t rounds) {
    bytes a = {1}, sums[CHAINS] = {0};
    for (int64_t round = 0; round < rounds; round++)
#pragma GCC unroll 24
        for (int i = 0; i < CHAINS; i++) {
            __asm__ volatile("" : "+v"(a), "+v"(sums[i]));
            sums[i] = ADD_PRODUCTS(sums[i], a, a);
        }
    return rounds * CHAINS * BYTES;
}
#else
int64_t multiply_bytes(int64_t rounds) { return (void)rounds, 0; }
#endif
