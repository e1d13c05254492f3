/* The vector code passes counts and cache types as constants into functions that must be inlined,
 * which gives one unrolled copy for each case with its accumulators in registers. */
#ifndef EKE_INLINE_H
#define EKE_INLINE_H

#if defined(_MSC_VER) && !defined(__clang__)
#define INLINE static __forceinline
#define UNROLLED
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 4")
#endif

#define EACH(i, n) UNROLLED for (int i = 0; i < (n); i++)

#endif
