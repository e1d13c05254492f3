/* The vector code passes counts and formats as constants into functions that must be inlined, which
 * gives one unrolled copy for each case with its accumulators in registers. Each copy that has an
 * inner loop is then kept APART, so that the compiler allocates registers for it alone. */
#ifndef EKE_INLINE_H
#define EKE_INLINE_H

#include <stdint.h>

#if defined(_MSC_VER) && !defined(__clang__)
#define INLINE static __forceinline
#define APART static __declspec(noinline)
#define UNROLLED
#elif defined(EKE_ROLLED) /* for the scalar path and for tests, which compile faster without it */
#define INLINE static inline
#define APART static
#define UNROLLED
#else
#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))
#ifdef __clang__ /* given a count, it unrolls by that count before the constants arrive */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#endif

/* Makes the next reads of an array loads, which are cheaper than taking a vector's lanes apart. */
#ifdef __GNUC__
#define FROM_MEMORY(array) __asm__("" : "+m"(array))
#else
#define FROM_MEMORY(array) (void)(array)
#endif

#define EACH(i, n) UNROLLED for (int i = 0; i < (n); i++)

/* function(arguments, n), with n as a constant, for n from 1 to `most`, which is 2 or 3. */
#define WITH_COUNT(n, most, function, ...)                \
    ((n) == 1                  ? function(__VA_ARGS__, 1) \
     : (n) == 2 || (most) == 2 ? function(__VA_ARGS__, 2) \
                               : function(__VA_ARGS__, 3))

#define LOG2_E 1.44269504f

enum {
    CACHE_LINE = 64,
    MAX_LANES = 16, /* floats in the widest vector */
};

static inline int64_t eke_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t eke_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t eke_div_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t eke_round_up(int64_t a, int64_t b) { return eke_div_up(a, b) * b; }

/* The next cache line's start, up to CACHE_LINE bytes on. */
static inline char *eke_aligned(void *p) {
    return (char *)p + CACHE_LINE - (uintptr_t)p % CACHE_LINE;
}

#endif
