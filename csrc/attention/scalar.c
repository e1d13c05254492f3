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

static float from_bf16(const void *source) {
    uint16_t high;
    memcpy(&high, source, sizeof high);
    const uint32_t bits = (uint32_t)high << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static void read_block(const uint8_t *block, const eke_fa_layout *layout, float *out) {
    const float scale = from_f16(block);
    const float shift = layout->centre ? from_f16(block + 2) + scale * (float)layout->centre : 0;
    const uint8_t *nibbles = block + layout->bytes - BLOCK / 2, *fifth = nibbles - BLOCK / 8;
    for (int d = 0; d < BLOCK; d++) {
        int level = layout->levels ? layout->levels[nibbles[d % 16] >> d / 16 * 4 & 15]
                                   : (int8_t)block[2 + d];
        if (layout->fifth_bit) level += (fifth[d / 8] >> d % 8 & 1) * 16;
        out[d] = scale * (float)level + shift;
    }
}

static void read_row(const char *row, int64_t type, int64_t size, float *out) {
    const eke_fa_layout *layout = &eke_fa_layouts[type];
    if (type == EKE_FA_F32) memcpy(out, row, (size_t)size * sizeof *out);
    for (int64_t d = 0; type == EKE_FA_F16 && d < size; d++) out[d] = from_f16(row + 2 * d);
    for (int64_t d = 0; type == EKE_FA_BF16 && d < size; d++) out[d] = from_bf16(row + 2 * d);
    for (int64_t d = 0; layout->quantised && d < size; d += BLOCK, row += layout->bytes)
        read_block((const uint8_t *)row, layout, out + d);
}

int64_t eke_attend_scalar(const eke_fa_problem *p, const eke_fa_job *job, eke_fa_state state,
                          float *scratch) {
    float *k = scratch;         /* [dk] */
    float *v = scratch + p->dk; /* [dv] */
    const int64_t rows = rows_per_head(p, job);
    int64_t loads = 0;

    for (int64_t head = job->head; head < job->head_end; head++) {
        const int64_t first_row = (head - job->head) * rows;
        for (int64_t cell = job->cell; cell < job->cell_end; cell++) {
            const int64_t stored = cache_row(p, job->seq, cell);
            bool loaded = false;
            for (int64_t row = first_row; stored >= 0 && row < first_row + rows; row++) {
                const int64_t token = token_of(p, job, row);
                const float bias = p->mask.data ? from_f16(mask_row(p, job->seq, token) + cell) : 0;
                if (bias == -INFINITY) continue;
                if (!loaded) {
                    read_row(row_at(&p->k, job->seq, head, stored), p->k.type, p->dk, k);
                    read_row(row_at(&p->v, job->seq, head, stored), p->v.type, p->dv, v);
                    loaded = true;
                    loads++;
                }

                const float *q = query_row(p, &p->q, job, row); /* [dk] */
                float dot = 0;
                for (int64_t d = 0; d < p->dk; d++) dot += q[d] * k[d];
                dot *= p->scale;
                if (p->soft_cap != 0) dot = p->soft_cap * tanhf(dot / p->soft_cap);
                const float score = (dot + slope_of(p, head_of(p, job, row)) * bias) * LOG2_E;

                const float max = fmaxf(state.max[row], score);
                const float keep = exp2f(state.max[row] - max), weight = exp2f(score - max);
                float *acc = state.acc + row * whole_blocks(p->dv); /* [dv] */
                for (int64_t d = 0; d < p->dv; d++) acc[d] = acc[d] * keep + weight * v[d];
                state.sum[row] = state.sum[row] * keep + weight;
                state.max[row] = max;
            }
        }
    }
    return loads / (job->head_end - job->head);
}
