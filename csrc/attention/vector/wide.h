/* Many query rows for each KV head. The rows lie across the vector lanes, in panels, so the softmax
 * needs no horizontal operation and neither K nor V is transposed. */
#include "panel_floats.h"
#if HAS_INTEGERS
#include "panel_integers.h"
#endif

/* Turns a panel's products for `count` cells into weights, and gives the factor for what it has
 * summed before. */
INLINE void soften_of(const panel *n, const staged *k, int count, float cap, const uint16_t *bias,
                      float *scores, float *keep, const int vectors) {
    const int64_t width = vectors * LANES, end = k->cells * width;
    EACH(w, vectors) {
        vec unit = vec_load(n->unit + w * LANES);
        float *own = scores + w * LANES;
        if (cap != 0 || bias) {
            const vec slope = vec_load(n->slope + w * LANES);
            for (int64_t at = w * LANES; at < count * width; at += width) {
                vec x = vec_mul(vec_load(scores + at), unit);
                if (cap != 0) x = vec_soft_cap(x, cap);
                if (bias) x = vec_fma(vec_load_f16((const char *)(bias + at)), slope, x);
                vec_store(scores + at, x);
            }
            unit = vec_all(1);
        }
        for (int64_t at = count * width; at < end; at += width)
            vec_store(own + at, vec_all(-INFINITY));

        vec top[STEPS];
        EACH(i, STEPS) top[i] = vec_all(-INFINITY);
        for (float *at = own; at < own + end; at += STEPS * width)
            EACH(i, STEPS) top[i] = vec_max(top[i], vec_load(at + i * width));
        EACH(i, STEPS - 1) top[0] = vec_max(top[0], top[i + 1]);
        const vec before = vec_load(n->max + w * LANES),
                  max = vec_max(before, vec_mul(top[0], unit));
        const vec kept = vec_exp2(vec_sub(before, max));

        vec sum = vec_all(0);
        for (float *at = own; at < own + end; at += STEPS * width)
            EACH(i, STEPS) {
                const vec score =
                    in_register(vec_mul(vec_load(at + i * width), unit)); /* as max was */
                const vec weight = vec_exp2(vec_sub(score, max));
                vec_store(at + i * width, weight);
                sum = vec_add(sum, weight);
            }
        vec_store(keep + w * LANES, kept);
        vec_store(n->max + w * LANES, max);
        vec_store(n->sum + w * LANES, vec_fma(vec_load(n->sum + w * LANES), kept, sum));
    }
}

APART void soften(const panel *n, const staged *k, int count, float cap, const uint16_t *bias,
                  float *scores, float *keep) {
    WITH_COUNT(n->vectors, FLOAT_VECTORS, soften_of, n, k, count, cap, bias, scores, keep);
}

/* A job's panels and what they share. */
typedef struct {
    int64_t rows, padded; /* of one head */
    int64_t width;        /* of every panel but a head's last */
    int64_t row_floats;
    float *panels;  /* [heads][padded][row_floats] */
    uint16_t *bias; /* for each panel of one head, [TILE][its rows] */
    float *scores;  /* [TILE * 3 / 2][MAX_WIDTH] */
    staged k, v;
} wide_job;

/* The panel that starts at row `first` of the job's head-th head. */
INLINE panel panel_at(const wide_job *j, int64_t head, int64_t first) {
    const int64_t width = eke_min(j->width, j->padded - first), key_blocks = j->k.from->blocks;
    panel n = {.vectors = (int)(width / LANES)};
    n.q = j->panels + (head * j->padded + first) * j->row_floats;
    n.acc = n.q + key_blocks * BLOCK * width;
    n.sums = n.acc + j->v.from->blocks * BLOCK * width;
    n.unit = n.sums + key_blocks * width;
    n.slope = n.unit + width;
    n.max = n.slope + width;
    n.sum = n.max + width;
    return n;
}

static void fill_panels(const eke_fa_problem *p, const eke_fa_job *job, const wide_job *j) {
    const reader *k = j->k.from;
    const int64_t depth = k->blocks * (k->integers ? BLOCK / 2 : BLOCK);
    float q[MAX_HEAD_SIZE], sums[MAX_HEAD_SIZE / BLOCK];
    memset(j->panels, 0,
           (size_t)((job->head_end - job->head) * j->padded * j->row_floats) * sizeof *q);
    for (int64_t row = job_rows(p, job); row--;) {
        const int64_t own = row % j->rows, lane = own % j->width;
        const panel n = panel_at(j, row / j->rows, own - lane);
        const int64_t width = n.vectors * LANES;
        n.unit[lane] = prepare_query(p, job, row, k, q, sums);
        n.slope[lane] = slope_of(p, head_of(p, job, row)) * LOG2_E;
        n.max[lane] = NO_SCORE;
        for (int64_t d = 0; d < depth; d++) memcpy(n.q + d * width + lane, q + d, sizeof *q);
        for (int64_t b = 0; k->shift && b < k->blocks; b++) n.sums[b * width + lane] = sums[b];
    }
}

static void empty_panels(const eke_fa_problem *p, const eke_fa_job *job, const wide_job *j,
                         eke_fa_state state) {
    for (int64_t row = job_rows(p, job); row--;) {
        const int64_t own = row % j->rows, lane = own % j->width;
        const panel n = panel_at(j, row / j->rows, own - lane);
        float *acc = state.acc + row * whole_blocks(p->dv);
        state.max[row] = n.max[lane];
        state.sum[row] = n.sum[lane];
        for (int64_t d = 0; d < p->dv; d++) acc[d] = n.acc[d * n.vectors * LANES + lane];
    }
}

static void fill_bias(const eke_fa_problem *p, const eke_fa_job *job, const tile *t,
                      const wide_job *j) {
    for (int64_t first = t->row - t->row % j->width; first < t->row_end; first += j->width) {
        const int64_t width = eke_min(j->width, j->padded - first);
        for (int64_t lane = 0; lane < width; lane++)
            copy_bias(p, job, t, eke_min(first + lane, j->rows - 1), j->bias + first * TILE + lane,
                      width);
    }
}

static void fold_head(const eke_fa_problem *p, const eke_fa_job *job, wide_job *j, int64_t head,
                      const tile *t) {
    const int64_t strips = (TILE + p->dv) / strip_of((int)(eke_min(j->width, j->padded) / LANES));
    lookahead ahead = look_ahead(p, job, t, head, TILE, strips * eke_div_up(j->padded, j->width));
    j->k.cells = j->v.cells = (int)eke_round_up(t->count, MAX_STRIP);
    EITHER(j->k.from->integers, stage_key_pairs(&j->k), stage_floats(&j->k));
    EITHER(j->v.from->integers, stage_value_pairs(&j->v), stage_floats(&j->v));
    for (int64_t first = t->row - t->row % j->width; first < t->row_end; first += j->width) {
        panel n = panel_at(j, head, first);
        float keep[MAX_WIDTH];
        n.ahead = &ahead;
        EITHER(j->k.from->integers, score_integers(&n, &j->k, j->scores),
               score_floats(&n, &j->k, j->scores));
        soften(&n, &j->k, t->count, p->soft_cap, t->biased ? j->bias + first * TILE : NULL,
               j->scores, keep);
        EITHER(j->v.from->integers, add_integers(&n, &j->v, j->scores, keep),
               add_floats(&n, &j->v, j->scores, keep));
    }
}

static int64_t attend_wide(const eke_fa_problem *p, const eke_fa_job *job, eke_fa_state state,
                           reader *k, reader *v, float *scratch) {
    wide_job j = {.rows = rows_per_head(p, job),
                  .k = {.from = k, .size = p->dk},
                  .v = {.from = v, .size = p->dv}};
    j.padded = eke_round_up(j.rows, LANES);
    j.width = k->integers || v->integers ? UNFUSED_VECTORS * LANES : FLOAT_VECTORS * LANES;
    j.row_floats = (k->blocks + v->blocks) * BLOCK + k->blocks + 4;
    j.panels = take(&scratch, (job->head_end - job->head) * j.padded * j.row_floats);
    j.bias = (uint16_t *)take(&scratch, j.padded * TILE / 2);
    j.scores = take(&scratch, TILE * 3 / 2 * MAX_WIDTH);
    j.k.values = take(&scratch, k->blocks * TILE * BLOCK);
    j.v.values = take(&scratch, v->blocks * TILE * BLOCK);
    j.v.peak = take(&scratch, TILE);
    fill_panels(p, job, &j);

    int64_t cells_read = 0;
    tile t;
    for (int64_t start = job->cell; start < job->cell_end; start += TILE) {
        if (!find_tile(p, job, start, TILE, &t)) continue;
        cells_read += t.count;
        enter_tile(k, &t);
        enter_tile(v, &t);
        if (t.biased) fill_bias(p, job, &t, &j);
        for (int64_t head = job->head; head < job->head_end; head++) {
            read_head(k, job, head, &t);
            read_head(v, job, head, &t);
            fold_head(p, job, &j, head - job->head, &t);
        }
    }
    empty_panels(p, job, &j, state);
    return cells_read;
}
