/* Counters that threads share. MSVC's C has no <stdatomic.h>. */
#ifndef EKE_ATOMICS_H
#define EKE_ATOMICS_H

/* atomic_add returns the value from before. What a thread wrote before it is visible to one that
 * then reads the sum. */
#ifdef _MSC_VER
#include <intrin.h>
static inline long atomic_add(long *counter, long n) { return _InterlockedExchangeAdd(counter, n); }
static inline long atomic_read(long *counter) { return _InterlockedOr(counter, 0); }
#else
static inline long atomic_add(long *counter, long n) {
    return __atomic_fetch_add(counter, n, __ATOMIC_ACQ_REL);
}
static inline long atomic_read(long *counter) { return __atomic_load_n(counter, __ATOMIC_ACQUIRE); }
#endif

#endif
