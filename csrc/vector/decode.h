/* Few query rows for each KV head. A head's values lie across the vector lanes and are converted in
 * registers. All heads finish a tile before the next begins, which is the cache's stored order. */
#include "tile.h"

enum {
    DECODE_TILE = 32,
    TEAM = 3, /* query rows that share each converted vector; more would spill the accumulators */
    CELLS_AT_ONCE = 4,
};

/* One head's K or V rows in a tile. */
typedef struct {
    const char *base;
    const int64_t *offset; /* [DECODE_TILE], padded with a visible cell */
    int count;
    int64_t size;
    const char *ahead; /* this head's share of the next tile, prefetched a block at a time */
} head_rows;

/* scores[team][DECODE_TILE] = q[team][size] . k */
INLINE void score_team(const head_rows *k, const float *q, float *scores, const int64_t type,
                       const int team) {
    const char *ahead = k->ahead;
    for (int c = 0; c < k->count; c += CELLS_AT_ONCE) {
        vec acc[TEAM][CELLS_AT_ONCE];
        EACH(r, team) EACH(i, CELLS_AT_ONCE) acc[r][i] = vec_all(0);
        const char *base = k->base;
        for (int64_t d = 0; d < k->size; d += BLOCK, base += block_bytes(type)) {
            EACH(i, CELLS_AT_ONCE) {
                const char *block = base + k->offset[c + i];
                prefetch(ahead);
                ahead += block_bytes(type);
                EACH(part, BLOCK / LANES) {
                    const vec x = block_scale(block_load(block, type, part), block, type);
                    EACH(r, team)
                        acc[r][i] = vec_fma(x, vec_load(q + r * k->size + d + part * LANES), acc[r][i]);
                }
            }
        }
        EACH(r, team)
            vec_store_sums(scores + r * DECODE_TILE + c, acc[r][0], acc[r][1], acc[r][2], acc[r][3]);
    }
}

/* out[team][size] = out * keep[team] + weights[team][DECODE_TILE] . v */
INLINE void add_team(const head_rows *v, const float *weights, const float *keep, float *out,
                     const int64_t type, const int team) {
    const char *base = v->base, *ahead = v->ahead;
    for (int64_t d = 0; d < v->size; d += BLOCK, base += block_bytes(type)) {
        vec acc[TEAM][BLOCK / LANES];
        EACH(r, team) EACH(part, BLOCK / LANES)
            acc[r][part] = vec_mul(vec_all(keep[r]), vec_load(out + r * v->size + d + part * LANES));
        for (int c = 0; c < v->count; c++) {
            const char *block = base + v->offset[c];
            prefetch(ahead);
            ahead += block_bytes(type);
            vec weight[TEAM];
            EACH(r, team) weight[r] = block_scale(vec_all(weights[r * DECODE_TILE + c]), block, type);
            EACH(part, BLOCK / LANES) {
                const vec x = block_load(block, type, part);
                EACH(r, team) acc[r][part] = vec_fma(x, weight[r], acc[r][part]);
            }
        }
        EACH(r, team) EACH(part, BLOCK / LANES)
            vec_store(out + r * v->size + d + part * LANES, acc[r][part]);
    }
}

/* Turns one row's scores into weights, and returns the factor for what it has summed before. */
INLINE float soften(float *scores, int count, float *row_max, float *row_sum) {
    for (int c = count; c < DECODE_TILE; c++) scores[c] = -INFINITY;
    vec max = vec_all(*row_max), sum = vec_all(0);
    for (int c = 0; c < DECODE_TILE; c += LANES) max = vec_max(max, vec_load(scores + c));
    max = vec_spread_max(max);
    for (int c = 0; c < DECODE_TILE; c += LANES) {
        const vec weight = vec_exp2(vec_sub(vec_load(scores + c), max));
        vec_store(scores + c, weight);
        sum = vec_add(sum, weight);
    }
    const float keep = vec_first(vec_exp2(vec_sub(vec_all(*row_max), max)));
    *row_max = vec_first(max);
    *row_sum = *row_sum * keep + vec_sum(sum);
    return keep;
}

/* Folds one tile of one head into the state's rows from `row` on. */
INLINE void fold_team(const eke_fa_problem *p, const eke_fa_job *job, const tile *t,
                      const head_rows *k, const head_rows *v, const float *q, eke_fa_state state,
                      int64_t row, const int team) {
    float scores[TEAM * DECODE_TILE], keep[TEAM];
    if (p->k.type == EKE_FA_F16)
        score_team(k, q + row * p->dk, scores, EKE_FA_F16, team);
    else
        score_team(k, q + row * p->dk, scores, EKE_FA_Q8_0, team);

    EACH(r, team) {
        float *own = scores + r * DECODE_TILE;
        if (t->biased) {
            const uint16_t *mask = mask_row(p, job->seq, token_of(p, job, row + r));
            for (int c = 0; c < t->count; c++) own[c] += bias_of(mask, t->cell[c]);
        }
        keep[r] = soften(own, t->count, state.max + row + r, state.sum + row + r);
    }

    if (p->v.type == EKE_FA_F16)
        add_team(v, scores, keep, state.acc + row * p->dv, EKE_FA_F16, team);
    else
        add_team(v, scores, keep, state.acc + row * p->dv, EKE_FA_Q8_0, team);
}

/* Memory streams fastest in address order. Where the heads of a cell lie side by side, as in
 * llama.cpp, the next tile is one run, and each head prefetches the next piece of that run instead
 * of its own scattered rows. A prefetch past the end of the cache is harmless. */
INLINE const char *next_share(const eke_fa_tensor *cache, const eke_fa_job *job, int64_t head,
                              int64_t start, int64_t size) {
    const bool side_by_side = cache->head_stride == size / BLOCK * block_bytes(cache->type);
    const int64_t piece = side_by_side ? DECODE_TILE * cache->head_stride : cache->head_stride;
    return row_at(cache, job->seq, 0, start + DECODE_TILE) + head * piece;
}

static void decode(const eke_fa_problem *p, const eke_fa_job *job, eke_fa_state state,
                   float *scratch) {
    const int64_t rows = rows_per_head(p, job);
    float *q = scratch; /* [all rows][dk], scaled */
    for (int64_t row = 0; row < job_rows(p, job); row++) {
        const float *source = query_row(p, &p->q, job, row), scale = p->scale * LOG2_E;
        for (int64_t d = 0; d < p->dk; d++) q[row * p->dk + d] = source[d] * scale;
    }

    for (int64_t start = job->cell; start < job->cell_end; start += DECODE_TILE) {
        tile t;
        find_tile(p, job, start, DECODE_TILE, &t);
        if (t.count == 0) continue;
        int64_t k_offset[DECODE_TILE], v_offset[DECODE_TILE];
        for (int c = 0; c < DECODE_TILE; c++) {
            const int64_t cell = t.cell[c < t.count ? c : 0];
            k_offset[c] = cell * p->k.row_stride;
            v_offset[c] = cell * p->v.row_stride;
        }

        for (int64_t head = job->head; head < job->head_end; head++) {
            const head_rows k = {row_at(&p->k, job->seq, head, 0), k_offset, t.count, p->dk,
                                 next_share(&p->k, job, head, start, p->dk)};
            const head_rows v = {row_at(&p->v, job->seq, head, 0), v_offset, t.count, p->dv,
                                 next_share(&p->v, job, head, start, p->dv)};
            int64_t row = (head - job->head) * rows;
            for (int64_t left = rows, team; left > 0; left -= team, row += team) {
                team = left == TEAM + 1 ? 2 : eke_min(left, TEAM);
                switch (team) {
                case 1: fold_team(p, job, &t, &k, &v, q, state, row, 1); break;
                case 2: fold_team(p, job, &t, &k, &v, q, state, row, 2); break;
                default: fold_team(p, job, &t, &k, &v, q, state, row, TEAM);
                }
            }
        }
    }
}
