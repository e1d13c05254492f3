/* The plain version, and the specification of the vector ones: one cell at a time. */
#include <math.h>
#include <string.h>

#include "kernel.h"

static float from_f16(const void *source) {
    uint16_t bits;
    memcpy(&bits, source, sizeof bits);
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size;
    if (exponent == 31)
        size = fraction ? NAN : INFINITY;
    else if (exponent == 0)
        size = (float)fraction * 0x1p-24f;
    else
        size = (float)(1024 + fraction) * (float)(1 << exponent) * 0x1p-25f;
    return bits >> 15 ? -size : size;
}

static void read_row(const char *row, int64_t type, int64_t size, float *out) {
    for (int64_t d = 0; d < size; d++) {
        if (type == EKE_FA_F16) {
            out[d] = from_f16(row + 2 * d);
        } else {
            const char *block = row + d / BLOCK * Q8_0_BLOCK_BYTES;
            out[d] = from_f16(block) * (float)(signed char)block[2 + d % BLOCK];
        }
    }
}

static void attend(const eke_fa_problem *p, const eke_fa_job *job, eke_fa_state state,
                   float *scratch) {
    float *k = scratch;         /* [dk] */
    float *v = scratch + p->dk; /* [dv] */
    const int64_t rows = rows_per_head(p, job);

    for (int64_t head = job->head; head < job->head_end; head++) {
        const int64_t first_row = (head - job->head) * rows;
        for (int64_t cell = job->cell; cell < job->cell_end; cell++) {
            bool loaded = false;
            for (int64_t row = first_row; row < first_row + rows; row++) {
                const int64_t token = token_of(p, job, row);
                const float bias = p->mask.data ? from_f16(mask_row(p, job->seq, token) + cell) : 0;
                if (bias == -INFINITY) continue;
                if (!loaded) {
                    read_row(row_at(&p->k, job->seq, head, cell), p->k.type, p->dk, k);
                    read_row(row_at(&p->v, job->seq, head, cell), p->v.type, p->dv, v);
                    loaded = true;
                }

                const float *q = query_row(p, &p->q, job, row); /* [dk] */
                float dot = 0;
                for (int64_t d = 0; d < p->dk; d++) dot += q[d] * k[d];
                const float score = (dot * p->scale + bias) * LOG2_E;

                const float max = fmaxf(state.max[row], score);
                const float keep = exp2f(state.max[row] - max), weight = exp2f(score - max);
                float *acc = state.acc + row * p->dv; /* [dv] */
                for (int64_t d = 0; d < p->dv; d++) acc[d] = acc[d] * keep + weight * v[d];
                state.sum[row] = state.sum[row] * keep + weight;
                state.max[row] = max;
            }
        }
    }
}

const eke_fa_isa eke_fa_scalar = {"scalar", attend, attend};
