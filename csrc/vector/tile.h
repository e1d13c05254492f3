/* What decode and prefill share: finding the visible cells, reading the cache, the exponential. */
#ifndef EKE_TILE_H
#define EKE_TILE_H

#include <math.h>

#include "../kernel.h"

/* The cells of one stretch of the cache that some token of the job can see. Others are never read. */
typedef struct {
    int count;
    bool biased; /* whether the mask holds anything but 0 for these cells */
    int64_t cell[TILE];
} tile;

INLINE void find_tile(const eke_fa_problem *p, const eke_fa_job *job, int64_t start, int height,
                      tile *t) {
    const int n = (int)eke_min(height, job->cell_end - start);
    uint16_t visible[TILE] = {0}, bits[TILE] = {0}, any_bits = 0;
    for (int64_t token = job->token; p->mask.data && token < job->token_end; token++) {
        const uint16_t *mask = mask_row(p, job->seq, token) + start;
        for (int c = 0; c < n; c++) {
            visible[c] |= mask[c] ^ HIDDEN;
            bits[c] |= mask[c];
        }
    }
    int count = 0;
    for (int c = 0; c < n; c++) {
        if (p->mask.data && !visible[c]) continue;
        t->cell[count++] = start + c;
        any_bits |= bits[c];
    }
    t->count = count;
    t->biased = any_bits != 0;
}

INLINE float bias_of(const uint16_t *mask, int64_t cell) {
    return vec_first(vec_all_f16(mask + cell)) * LOG2_E;
}

/* A cache row is blocks of 32 values; a value is block_scale times what block_load gives. */
INLINE int block_bytes(int64_t type) { return type == EKE_FA_F16 ? 2 * BLOCK : Q8_0_BLOCK_BYTES; }

INLINE vec block_load(const char *block, int64_t type, int part) {
    return type == EKE_FA_F16 ? vec_load_f16(block + 2 * LANES * part)
                              : vec_load_i8(block + 2 + LANES * part);
}

INLINE vec block_scale(vec x, const char *block, int64_t type) {
    return type == EKE_FA_F16 ? x : vec_mul(x, vec_all_f16(block));
}

INLINE void prefetch_row(const char *row, int64_t bytes) {
    for (int64_t b = 0; b < bytes; b += 64) prefetch(row + b);
}

/* 2^x for x <= 0, within 3e-6 of itself: a minimax quartic on [-1/2, 1/2] times a power of two.
 * Anything under 2^-64 is 0, which also keeps slow denormals out of the sums. */
INLINE vec vec_exp2(vec x) {
    const vec rounder = vec_all(0x1.8p23f); /* adding it leaves the nearest integer in the low bits */
    const vec shifted = vec_add(x, rounder);
    const vec f = vec_sub(x, vec_sub(shifted, rounder));
    vec y = vec_fma(vec_all(0.00958285362f), f, vec_all(0.0559064248f));
    y = vec_fma(y, f, vec_all(0.240240986f));
    y = vec_fma(y, f, vec_all(0.693124193f));
    y = vec_fma(y, f, vec_all(1));
    return vec_zero_below(vec_add_exponent(y, shifted), x, vec_all(-64));
}

#endif
