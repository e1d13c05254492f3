/* The vector code passes counts and formats as constants into functions that must be inlined, which
 * gives one unrolled copy for each case with its accumulators in registers. Each copy that has an
 * inner loop is then kept APART, so that the compiler allocates registers for it alone. */
#ifndef EKE_INLINE_H
#define EKE_INLINE_H

#if defined(_MSC_VER) && !defined(__clang__)
#define INLINE static __forceinline
#define APART static __declspec(noinline)
#define UNROLLED
#else
#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))
#ifdef __clang__ /* given a count, it unrolls by that count before the constants arrive */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 8")
#endif
#endif

#define EACH(i, n) UNROLLED for (int i = 0; i < (n); i++)

/* function(arguments, n), with n as a constant, for n from 1 to `most`, which is 2 or 3. */
#define WITH_COUNT(n, most, function, ...)                \
    ((n) == 1                  ? function(__VA_ARGS__, 1) \
     : (n) == 2 || (most) == 2 ? function(__VA_ARGS__, 2) \
                               : function(__VA_ARGS__, 3))

#endif
