/* The exponential, and the soft cap and SiLU that are made from it. All give NaN for NaN. */
#ifndef EKE_EXPONENTIAL_H
#define EKE_EXPONENTIAL_H

#include "../simd/simd.h"

/* Adding it to a small float leaves the nearest integer in the low bits. */
#define ROUNDER 0x1.8p23f

/* Returns 2^n, and leaves x - n in `rest`, for the integer n nearest to x. */
INLINE vec split_power(vec x, vec *rest) {
    const vec rounder = vec_all(ROUNDER + 127), shifted = vec_add(x, rounder);
    *rest = vec_sub(x, vec_sub(shifted, rounder));
    return vec_low_bits_as_exponent(shifted);
}

/* 2^x for x <= 127, within 3e-6 of itself: a minimax quartic on [-1/2, 1/2] times a power of two.
 * Anything under 2^-64 is 0, which also keeps slow denormals out of the sums. */
INLINE vec vec_exp2(vec x) {
    vec f;
    const vec power = split_power(x, &f);
    vec y = vec_fma(vec_all(0.00958285362f), f, vec_all(0.0559064248f));
    y = vec_fma(y, f, vec_all(0.240240986f));
    y = vec_fma(y, f, vec_all(0.693124193f));
    y = vec_fma(y, f, vec_all(1));
    return vec_zero_below(vec_mul(y, power), x, vec_all(-64));
}

/* cap * tanh(s / cap) for a score s, both in base 2. The cap multiplies any error, so this takes
 * m = e^(2s / cap) - 1 from a longer series without the subtraction; the tanh is m / (m + 2). */
INLINE vec vec_soft_cap(vec score, float cap) {
    vec f, x = vec_mul(score, vec_all(2 / cap));
    x = vec_min(vec_all(40), vec_max(vec_all(-40), x));
    const vec power = split_power(x, &f);
    vec y = vec_fma(vec_all(1.54035304e-4f), f, vec_all(1.33335581e-3f));
    y = vec_fma(y, f, vec_all(9.61812911e-3f));
    y = vec_fma(y, f, vec_all(5.55041087e-2f));
    y = vec_fma(y, f, vec_all(0.240226507f));
    y = vec_fma(y, f, vec_all(0.693147181f));
    const vec m = vec_fma(vec_mul(y, f), power, vec_sub(power, vec_all(1)));
    return vec_mul(vec_all(cap * LOG2_E), vec_div(m, vec_add(m, vec_all(2))));
}

/* x / (1 + e^-x) */
INLINE vec vec_silu(vec x) {
    const vec power = vec_exp2(vec_min(vec_all(64), vec_mul(x, vec_all(-LOG2_E))));
    return vec_div(x, vec_add(power, vec_all(1)));
}

#endif
