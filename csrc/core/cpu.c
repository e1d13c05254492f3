#include "cpu.h"

#include <stdbool.h>

#if defined(EKE_EMULATED)
static int detect(void) { return ~0; }

#elif defined(__x86_64__) || defined(_M_X64)
#ifdef _MSC_VER
#include <intrin.h>
static void cpuid(int leaf, int part, unsigned r[4]) { __cpuidex((int *)r, leaf, part); }
static unsigned saved_registers(void) { return (unsigned)_xgetbv(0); }
#else
#include <cpuid.h>
static void cpuid(int leaf, int part, unsigned r[4]) {
    __cpuid_count(leaf, part, r[0], r[1], r[2], r[3]);
}
static unsigned saved_registers(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
#endif

static bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static int detect(void) {
    enum { SSSE3 = 1 << 9, FMA = 1 << 12, SSE4_1 = 1 << 19, OSXSAVE = 1 << 27, AVX = 1 << 28 };
    enum { F16C = 1 << 29, AVX2 = 1 << 5, YMM_STATE = 0x06, ZMM_STATE = 0xE6 };
    enum { AVX_VNNI = 1 << 4, AVX512_VNNI = 1 << 11 };
    const unsigned avx512_f_dq_bw_vl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;
    unsigned top[4], basic[4], extended[4] = {0}, latest[4] = {0};
    cpuid(0, 0, top);
    cpuid(1, 0, basic);
    if (top[0] >= 7) cpuid(7, 0, extended);
    if (extended[0] >= 1) cpuid(7, 1, latest);

    if (!has(basic[2], SSSE3 | SSE4_1)) return 0;
    if (!has(basic[2], OSXSAVE | AVX | F16C) || !has(saved_registers(), YMM_STATE)) return HAS_SSE4;
    if (!has(basic[2], FMA) || !has(extended[1], AVX2)) return HAS_SSE4 | HAS_AVX;
    int found = HAS_SSE4 | HAS_AVX | HAS_AVX2 | (has(latest[0], AVX_VNNI) ? HAS_AVX_VNNI : 0);
    if (has(extended[1], avx512_f_dq_bw_vl) && has(saved_registers(), ZMM_STATE))
        found |= HAS_AVX512 | (has(extended[2], AVX512_VNNI) ? HAS_AVX512_VNNI : 0);
    return found;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
static int detect(void) {
    enum { DOT_PRODUCTS = 1 << 20 };
    return getauxval(AT_HWCAP) & DOT_PRODUCTS ? HAS_NEON_DOT : 0;
}

#elif defined(__aarch64__) && defined(__APPLE__)
static int detect(void) { return HAS_NEON_DOT; }

#else
static int detect(void) { return 0; }
#endif

/* Remembered, because cpuid takes tens of microseconds in a virtual machine. Threads that race
 * here all store the same value. */
int eke_cpu_features(void) {
    static volatile int known;
    if (!known) known = detect() | 1 << 30;
    return known;
}
