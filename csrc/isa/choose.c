/* Run-time choice of instruction set. Compiled for the baseline CPU, so it loads anywhere. */
#include "../kernel.h"

#if defined(EKE_X86)
static const eke_fa_isa *const best_first[] = {&eke_fa_avx512, &eke_fa_avx2, &eke_fa_avx,
                                               &eke_fa_sse4, &eke_fa_scalar};

#ifdef _MSC_VER
#include <intrin.h>
static void cpuid(int leaf, unsigned r[4]) { __cpuidex((int *)r, leaf, 0); }
static unsigned saved_registers(void) { return (unsigned)_xgetbv(0); }
#else
#include <cpuid.h>
static void cpuid(int leaf, unsigned r[4]) { __cpuid_count(leaf, 0, r[0], r[1], r[2], r[3]); }
static unsigned saved_registers(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
#endif

static bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/* The place in best_first of the best that both the CPU and the operating system support. */
static int detect(void) {
    enum { SSSE3 = 1 << 9, FMA = 1 << 12, SSE4_1 = 1 << 19, OSXSAVE = 1 << 27, AVX = 1 << 28 };
    enum { F16C = 1 << 29, AVX2 = 1 << 5, YMM_STATE = 0x06, ZMM_STATE = 0xE6 };
    const unsigned avx512_f_dq_bw_vl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;
    unsigned top[4], basic[4], extended[4] = {0};
    cpuid(0, top);
    cpuid(1, basic);
    if (top[0] >= 7) cpuid(7, extended);
    if (!has(basic[2], SSSE3 | SSE4_1)) return 4;
    if (!has(basic[2], OSXSAVE | AVX | F16C) || !has(saved_registers(), YMM_STATE)) return 3;
    if (!has(basic[2], FMA) || !has(extended[1], AVX2)) return 2;
    return has(extended[1], avx512_f_dq_bw_vl) && has(saved_registers(), ZMM_STATE) ? 0 : 1;
}

/* Remembered, because cpuid takes tens of microseconds in a virtual machine. Threads that race
 * here all store the same value. */
static int first_usable(void) {
    static volatile int known = -1;
    if (known < 0) known = detect();
    return known;
}
#else
static const eke_fa_isa *const best_first[] = {
#if defined(EKE_ARM)
    &eke_fa_neon,
#elif defined(EKE_EMULATED_AVX512) /* for tests on CPUs without it */
    &eke_fa_avx512,
#endif
    &eke_fa_scalar};

static int first_usable(void) { return 0; }
#endif

const eke_fa_isa *eke_fa_find_isa(int index) {
    const int usable = (int)(sizeof best_first / sizeof *best_first) - first_usable();
    return index >= 0 && index < usable ? best_first[first_usable() + index] : NULL;
}

const char *eke_fa_isa_name(int index) {
    const eke_fa_isa *isa = eke_fa_find_isa(index);
    return isa ? isa->name : NULL;
}
