/* Prepares one query row for its products with K. */
#ifndef EKE_QUERY_H
#define EKE_QUERY_H

#include "../../core/exponential.h"
#include "reader.h"

#define INT16_TOP 32767.0f
#define TINY 1e-30f /* keeps a divisor off 0 */

INLINE vec vec_abs(vec x) { return vec_max(vec_sub(vec_all(0), x), x); }

/* Rounds the values to 16-bit integers, both in place and into `rounded`. Returns what 1 stands
 * for, which is NaN if any value is. */
static float round_query(float *values, int64_t size, int16_t *rounded) {
    vec peak = vec_all(TINY), zero = vec_all(0);
    for (int64_t d = 0; d < size; d += LANES) {
        peak = vec_max(peak, vec_abs(vec_load(values + d)));
        zero = vec_fma(vec_load(values + d), vec_all(0), zero);
    }
    const float largest = vec_largest(peak), inverse = INT16_TOP / largest;
    for (int64_t d = 0; d < size; d++) {
        const float shifted = values[d] * inverse + ROUNDER;
        uint32_t bits;
        memcpy(&bits, &shifted, sizeof bits);
        rounded[d] = (int16_t)bits;
        values[d] = shifted - ROUNDER;
    }
    return largest / INT16_TOP + vec_sum(zero);
}

/* Fills q[whole blocks] with the scaled row, as floats or as integers, and for a K with shifts
 * sums[blocks] with each block's sum. Returns the factor that turns their products into scores. */
static float prepare_query(const eke_fa_problem *p, const eke_fa_job *job, int64_t row,
                           const reader *k, float *q, float *sums) {
    const float *source = query_row(p, &p->q, job, row), scale = p->scale * LOG2_E;
    const int64_t dk = p->dk, size = k->blocks * BLOCK;
    float spare[MAX_HEAD_SIZE], *values = k->integers ? spare : q;
    for (int64_t d = 0; d < dk; d++) values[d] = source[d] * scale;
    for (int64_t d = dk; d < size; d++) values[d] = 0;
    const float unit = k->integers ? round_query(values, size, (int16_t *)q) : 1;
    for (int64_t b = 0; k->shift && b < k->blocks; b++) {
        vec sum = vec_all(0);
        EACH(part, PARTS) sum = vec_add(sum, vec_load(values + b * BLOCK + part * LANES));
        sums[b] = vec_sum(sum);
    }
    return unit;
}

#endif
