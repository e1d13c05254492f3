/* Run-time choice of instruction set. Compiled for the baseline CPU, so it loads anywhere. */
#include "kernel.h"

#ifdef EKE_HAVE_AVX2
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

static bool detect_avx2(void) {
    const unsigned fma = 1u << 12, osxsave = 1u << 27, avx = 1u << 28, f16c = 1u << 29;
    const unsigned needed = fma | osxsave | avx | f16c, xmm_and_ymm = 6, avx2 = 1u << 5;
    unsigned r[4];
    cpuid(0, r);
    if (r[0] < 7) return false;
    cpuid(1, r);
    if ((r[2] & needed) != needed || (saved_registers() & xmm_and_ymm) != xmm_and_ymm) return false;
    cpuid(7, r);
    return r[1] & avx2;
}

/* Remembered, because cpuid takes tens of microseconds in a virtual machine. Threads that race
 * here all store the same value. */
static bool has_avx2(void) {
    static volatile int known = -1;
    if (known < 0) known = detect_avx2();
    return known;
}
#endif

const eke_fa_isa *eke_fa_find_isa(int index) {
#ifdef EKE_HAVE_AVX2
    if (has_avx2() && index-- == 0) return &eke_fa_avx2;
#endif
    return index == 0 ? &eke_fa_scalar : NULL;
}

const char *eke_fa_isa_name(int index) {
    const eke_fa_isa *isa = eke_fa_find_isa(index);
    return isa ? isa->name : NULL;
}
