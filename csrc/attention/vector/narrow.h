/* Few query rows for each KV head: they go through each tile in bundles. */
#include "bundle.h"

enum { SHORT_TILE = NARROW_TILE / 2, LONG_ROW_BYTES = 2048 };

/* A job's query rows, in the order of its state. */
typedef struct {
    eke_fa_state state;
    int height;          /* of its tiles */
    float *q;            /* [blocks][rows][BLOCK] */
    float *sums;         /* [rows][blocks] */
    float *unit, *slope; /* [rows] */
    float *total;        /* [rows][LANES]: the state's sum, still spread over the lanes */
} narrow_job;

/* Turns one row's products into scores, where that takes more than its unit. */
APART void adjust_row(const eke_fa_problem *p, const eke_fa_job *job, const tile *t,
                      const reader *k, const narrow_job *j, int64_t row, float *scores) {
    uint16_t bias[NARROW_TILE] = {0};
    if (t->biased) copy_bias(p, job, t, row, bias, 1);
    for (int c = 0; c < t->count; c += LANES) {
        vec x = vec_load(scores + c);
        for (int64_t b = 0; k->shift && b < k->blocks; b++)
            x = vec_fma(vec_load(k->shift + b * TILE + c), vec_all(j->sums[row * k->blocks + b]),
                        x);
        x = vec_mul(x, vec_all(j->unit[row]));
        if (p->soft_cap != 0) x = vec_soft_cap(x, p->soft_cap);
        if (t->biased)
            x = vec_fma(vec_load_f16((const char *)(bias + c)), vec_all(j->slope[row]), x);
        vec_store(scores + c, x);
    }
    for (int c = t->count; c < NARROW_TILE; c++) scores[c] = -INFINITY;
}

/* Turns one row's scores into weights. A new maximum, which soon becomes rare, scales down what the
 * row has summed so far. */
INLINE void soften_row(const narrow_job *j, int64_t row, int64_t dv, float unit, float *scores,
                       const int vectors) {
    float *max = j->state.max + row, *total = j->total + row * LANES;
    vec x[NARROW_TILE / LANES];
    EACH(i, vectors) x[i] = in_register(vec_mul(vec_load(scores + i * LANES), vec_all(unit)));
    vec top = x[0], sum = vec_load(total);
    EACH(i, vectors - 1) top = vec_max(top, x[i + 1]);
    const float largest = vec_largest(top);
    if (largest > *max) {
        const vec keep = vec_exp2(vec_all(*max - largest));
        for (float *acc = j->state.acc + row * dv, *end = acc + dv; acc < end; acc += LANES)
            vec_store(acc, vec_mul(vec_load(acc), keep));
        sum = vec_mul(sum, keep);
        *max = largest;
    }
    top = vec_all(*max);
    EACH(i, vectors) {
        const vec weight = vec_exp2(vec_sub(x[i], top));
        vec_store(scores + i * LANES, weight);
        sum = vec_add(sum, weight);
    }
    vec_store(total, sum);
}

/* Folds a tile of one head into the state's rows from `row` on. */
INLINE void fold_bundles(const eke_fa_problem *p, const eke_fa_job *job, const tile *t,
                         const reader *k, const reader *v, const narrow_job *j, int64_t row,
                         bundle *n) {
    const int64_t dv = v->blocks * BLOCK;
    const bool plain = !k->shift && p->soft_cap == 0 && !t->biased && t->count == j->height;
    for (int64_t left = t->row_end - t->row; left > 0; left -= n->rows, row += n->rows) {
        n->rows = left == BUNDLE + 1 ? 2 : (int)eke_min(left, BUNDLE);
        n->q = j->q + row * BLOCK;
        n->acc = j->state.acc + row * dv;
        dot_bundle(n, k);
        for (int r = 0; !plain && r < n->rows; r++)
            adjust_row(p, job, t, k, j, row + r, n->scores + r * NARROW_TILE);
        for (int r = 0; r < n->rows; r++) {
            float *scores = n->scores + r * NARROW_TILE;
            const float unit = plain ? j->unit[row + r] : 1;
            if (j->height == SHORT_TILE)
                soften_row(j, row + r, dv, unit, scores, SHORT_TILE / LANES);
            else
                soften_row(j, row + r, dv, unit, scores, NARROW_TILE / LANES);
        }
        add_bundle(n, v);
    }
}

static int64_t attend_narrow(const eke_fa_problem *p, const eke_fa_job *job, eke_fa_state state,
                             reader *k, reader *v, float *scratch) {
    const int64_t rows = job_rows(p, job), head_rows = rows_per_head(p, job),
                  dk = k->blocks * BLOCK;
    /* Long rows of floats are bound by memory, which a prefetch half as far ahead suits better. */
    const bool shorter =
        v->format != AS_LEVELS && p->v.row_stride >= LONG_ROW_BYTES && head_rows <= BUNDLE + 1;
    narrow_job j = {.state = state, .height = shorter ? SHORT_TILE : NARROW_TILE};
    j.q = take(&scratch, rows * dk);
    j.sums = take(&scratch, rows * k->blocks);
    j.unit = take(&scratch, rows);
    j.slope = take(&scratch, rows);
    j.total = take(&scratch, rows * LANES);
    for (int64_t row = 0; row < rows; row++) {
        float q[MAX_HEAD_SIZE];
        const int64_t used = k->integers ? BLOCK / 2 : BLOCK;
        j.unit[row] = prepare_query(p, job, row, k, q, j.sums + row * k->blocks);
        for (int64_t b = 0; b < k->blocks; b++)
            memcpy(j.q + (b * rows + row) * BLOCK, q + b * used, (size_t)used * sizeof *q);
        j.slope[row] = slope_of(p, head_of(p, job, row)) * LOG2_E;
        vec_store(j.total + row * LANES, vec_all(0));
    }

    /* The products' own prefetches can follow only a single run. */
    const bool one_run =
        is_one_run(&p->k, job, k->row_bytes) && is_one_run(&p->v, job, v->row_bytes);
    const int64_t prefetches = eke_div_up(head_rows, BUNDLE) * prefetches_in_bundle(k, v);
    bundle n = {.q_step = rows * BLOCK, .scores = take(&scratch, BUNDLE * NARROW_TILE)};
    n.k.step = one_run ? eke_div_up(NARROW_TILE * k->row_bytes, prefetches) : 0;
    n.v.step = one_run ? eke_div_up(NARROW_TILE * v->row_bytes, prefetches) : 0;

    int64_t cells_read = 0;
    tile t;
    for (int64_t start = job->cell; start < job->cell_end; start += j.height) {
        if (!find_tile(p, job, start, j.height, &t)) continue;
        cells_read += t.count;
        enter_tile(k, &t);
        enter_tile(v, &t);
        n.cells = (int)eke_round_up(t.count, CELLS_AT_ONCE);
        n.k.at = next_tile(&p->k, job, &t);
        n.v.at = next_tile(&p->v, job, &t);
        for (int64_t head = 0; head < job->head_end - job->head; head++) {
            if (!one_run) {
                lookahead ahead = look_ahead(p, job, &t, head, j.height, 1);
                prefetch_rows(&ahead);
            }
            read_head(k, job, job->head + head, &t);
            read_head(v, job, job->head + head, &t);
            fold_bundles(p, job, &t, k, v, &j, head * head_rows + t.row, &n);
        }
    }
    for (int64_t row = 0; row < rows; row++)
        state.sum[row] = vec_sum(vec_load(j.total + row * LANES));
    return cells_read;
}
