/* Many query rows for each KV head. The rows lie across the vector lanes, so the softmax needs no
 * horizontal operation and neither K nor V is transposed: both products are one small matrix
 * multiply that broadcasts cache values. */
#include "tile.h"

enum {
    PANEL_VECTORS = 3, /* with STRIP, 12 accumulators and 4 operands: all of AVX2's registers */
    PANEL = PANEL_VECTORS * LANES,
    STRIP = 4,
};

/* One panel of query rows, `vectors` vectors wide. Its arrays are [index][row of the panel]. */
typedef struct {
    const float *q;    /* [dk][width], scaled */
    const float *bias; /* [TILE][width], or NULL */
    float *acc;        /* [dv][width] */
    float *max, *sum;  /* [width] */
} panel;

/* acc[s] += the sum over i < depth of cache[s * across + i * along] * rows[i] */
INLINE void multiply_strip(vec acc[STRIP][PANEL_VECTORS], const float *cache, int64_t across,
                           int64_t along, const float *rows, int64_t depth, const int vectors) {
    for (int64_t i = 0; i < depth; i++, cache += along, rows += vectors * LANES) {
        vec r[PANEL_VECTORS];
        EACH(w, vectors) r[w] = vec_load(rows + w * LANES);
        EACH(s, STRIP) {
            const vec x = vec_all(cache[s * across]);
            EACH(w, vectors) acc[s][w] = vec_fma(x, r[w], acc[s][w]);
        }
    }
}

/* Folds one tile, k[count][dk] and v[count][dv], into one panel. */
INLINE void fold_panel(const eke_fa_problem *p, const panel *n, const float *k, const float *v,
                       int count, float *scores, const int vectors) {
    const int width = vectors * LANES;
    vec acc[STRIP][PANEL_VECTORS], max[PANEL_VECTORS], keep[PANEL_VECTORS];

    for (int c = 0; c < count; c += STRIP) {
        EACH(s, STRIP) EACH(w, vectors) acc[s][w] = vec_all(0);
        multiply_strip(acc, k + c * p->dk, p->dk, 1, n->q, p->dk, vectors);
        EACH(s, STRIP) EACH(w, vectors) vec_store(scores + (c + s) * width + w * LANES, acc[s][w]);
    }
    for (int i = 0; n->bias && i < count * width; i += LANES)
        vec_store(scores + i, vec_add(vec_load(scores + i), vec_load(n->bias + i)));

    EACH(w, vectors) max[w] = vec_load(n->max + w * LANES);
    for (int c = 0; c < count; c++)
        EACH(w, vectors) max[w] = vec_max(max[w], vec_load(scores + c * width + w * LANES));
    EACH(w, vectors) {
        keep[w] = vec_exp2(vec_sub(vec_load(n->max + w * LANES), max[w]));
        vec sum = vec_all(0);
        for (float *s = scores + w * LANES; s < scores + count * width; s += width) {
            const vec weight = vec_exp2(vec_sub(vec_load(s), max[w]));
            vec_store(s, weight);
            sum = vec_add(sum, weight);
        }
        vec_store(n->max + w * LANES, max[w]);
        vec_store(n->sum + w * LANES, vec_fma(vec_load(n->sum + w * LANES), keep[w], sum));
    }

    for (int64_t d = 0; d < p->dv; d += STRIP) {
        float *out = n->acc + d * width;
        EACH(s, STRIP) EACH(w, vectors)
            acc[s][w] = vec_mul(keep[w], vec_load(out + s * width + w * LANES));
        multiply_strip(acc, v + d, 1, p->dv, scores, count, vectors);
        EACH(s, STRIP) EACH(w, vectors) vec_store(out + s * width + w * LANES, acc[s][w]);
    }
}

/* The tile's rows of K or V as f32, padded with zeros to whole strips. */
static void convert_tile(const eke_fa_tensor *cache, const eke_fa_job *job, const tile *t,
                         int64_t size, float *out) {
    const int64_t type = cache->type, step = block_bytes(type);
    for (int c = 0; c < t->count; c++) {
        const char *block = row_at(cache, job->seq, job->head, t->cell[c]);
        if (c + 8 < t->count)
            prefetch_row(row_at(cache, job->seq, job->head, t->cell[c + 8]), size / BLOCK * step);
        for (int64_t d = 0; d < size; d += BLOCK, block += step, out += BLOCK)
            EACH(part, BLOCK / LANES)
                vec_store(out + part * LANES, block_scale(block_load(block, type, part), block, type));
    }
    memset(out, 0, (size_t)((eke_round_up(t->count, STRIP) - t->count) * size) * sizeof *out);
}

/* Where a query row starts in an array of panels `depth` deep, and the step to its next value. */
typedef struct {
    int64_t start, step;
} column;

INLINE column column_of(int64_t row, int64_t padded_rows, int64_t depth) {
    const int64_t first = row - row % PANEL;
    return (column){first * depth + row % PANEL, eke_min(PANEL, padded_rows - first)};
}

static void prefill(const eke_fa_problem *p, const eke_fa_job *job, eke_fa_state state,
                    float *scratch) {
    const int64_t rows = job_rows(p, job), padded = eke_round_up(rows, LANES);
    float *q = scratch;                   /* panels of [dk][width] */
    float *acc = q + padded * p->dk;      /* panels of [dv][width] */
    float *bias = acc + padded * p->dv;   /* panels of [TILE][width] */
    float *k = bias + padded * TILE;      /* [TILE][dk] */
    float *v = k + TILE * p->dk;          /* [TILE][dv] */
    float *scores = v + TILE * p->dv;     /* [TILE][width] */
    memset(scratch, 0, (size_t)(k - scratch) * sizeof *scratch);

    for (int64_t row = 0; row < rows; row++) {
        const float *source = query_row(p, &p->q, job, row), scale = p->scale * LOG2_E;
        const column at = column_of(row, padded, p->dk);
        for (int64_t d = 0; d < p->dk; d++) q[at.start + d * at.step] = source[d] * scale;
    }

    for (int64_t start = job->cell; start < job->cell_end; start += TILE) {
        tile t;
        find_tile(p, job, start, TILE, &t);
        if (t.count == 0) continue;
        convert_tile(&p->k, job, &t, p->dk, k);
        convert_tile(&p->v, job, &t, p->dv, v);
        for (int64_t row = 0; t.biased && row < rows; row++) {
            const uint16_t *mask = mask_row(p, job->seq, token_of(p, job, row));
            const column at = column_of(row, padded, TILE);
            for (int c = 0; c < t.count; c++) bias[at.start + c * at.step] = bias_of(mask, t.cell[c]);
        }

        for (int64_t row = 0; row < padded; row += PANEL) {
            const panel n = {q + row * p->dk, t.biased ? bias + row * TILE : NULL, acc + row * p->dv,
                             state.max + row, state.sum + row};
            switch ((padded - row) / LANES) {
            case 1: fold_panel(p, &n, k, v, t.count, scores, 1); break;
            case 2: fold_panel(p, &n, k, v, t.count, scores, 2); break;
            default: fold_panel(p, &n, k, v, t.count, scores, PANEL_VECTORS);
            }
        }
    }

    for (int64_t row = 0; row < rows; row++) {
        const column at = column_of(row, padded, p->dv);
        for (int64_t d = 0; d < p->dv; d++) state.acc[row * p->dv + d] = acc[at.start + d * at.step];
    }
}
