/* The narrow algorithm's two products, for a bundle of query rows and one head's tile. A head's
 * values lie across the vector lanes and are converted in registers, once for the whole bundle. */
#include "lookahead.h"
#include "query.h"

enum {
    NARROW_TILE = TILE_STEP,
    BUNDLE = 3, /* rows; more would spill the accumulators */
    CELLS_AT_ONCE = 4,
    PARTS_AT_ONCE = PARTS < 4 ? PARTS : 4,
};

typedef struct {
    int rows, cells;
    const float
        *q; /* for each block, [rows][BLOCK] floats or the same room half full of integers */
    int64_t q_step; /* from one block to the next */
    float *acc;     /* [rows][whole blocks] */
    float *scores;  /* [rows][NARROW_TILE], then the weights */
    stream k, v;    /* each advances one step for every block that a product loads */
} bundle;

/* How often each stream advances in one bundle's products. */
INLINE int64_t prefetches_in_bundle(const reader *k, const reader *v) {
    return NARROW_TILE * (k->blocks + v->blocks * (PARTS / PARTS_AT_ONCE));
}

/* acc[r][i] += one block of row r of q . that block of cell i */
INLINE void dot_block(vec acc[BUNDLE][CELLS_AT_ONCE], const char *const *block, const float *scale,
                      const float *q, const enum format format, const int rows) {
    EACH(part, PARTS) {
        vec query[BUNDLE];
        EACH(r, rows) query[r] = vec_load(q + r * BLOCK + part * LANES);
        EACH(i, CELLS_AT_ONCE) {
            vec x = load_part(block[i], part, format);
            if (format == AS_LEVELS) x = vec_mul(x, vec_all(scale[i]));
            EACH(r, rows) acc[r][i] = vec_accumulate(acc[r][i], x, query[r]);
        }
    }
}

#if HAS_INTEGERS
INLINE void dot_integer_block(vec acc[BUNDLE][CELLS_AT_ONCE], const char *const *block,
                              const float *scale, const float *q, const int rows) {
    EACH(i, CELLS_AT_ONCE) {
        ints dot[BUNDLE];
        EACH(part, PARTS / 2) {
            const pairs x = pairs_widen(block[i] + 2 * LANES * part);
            EACH(r, rows) {
                const ints own = pairs_dot(x, pairs_load(q + r * BLOCK + part * LANES));
                dot[r] = part ? ints_add(dot[r], own) : own;
            }
        }
        EACH(r, rows) acc[r][i] = vec_accumulate(acc[r][i], ints_to_vec(dot[r]), vec_all(scale[i]));
    }
}
#endif

INLINE void dot_rows(bundle *n, const reader *k, const enum format format, const bool integers,
                     const int rows) {
    const int64_t step = k->step, q_step = n->q_step;
    const float *const end = n->q + k->blocks * q_step;
    stream ahead_k = {n->k.at, 2 * n->k.step}, ahead_v = {n->v.at, 2 * n->v.step};
    for (int64_t c = 0; c < n->cells; c += CELLS_AT_ONCE) {
        vec acc[BUNDLE][CELLS_AT_ONCE];
        const char *block[CELLS_AT_ONCE];
        const float *scale = k->scale + c;
        EACH(r, rows)
            EACH(i, CELLS_AT_ONCE) acc[r][i] = vec_all(0);
        EACH(i, CELLS_AT_ONCE) block[i] = k->base + k->offset[c + i];
        for (const float *q = n->q; q < end; q += q_step, scale += TILE) {
            EACH(i, CELLS_AT_ONCE / 2) prefetch_next(&ahead_k), prefetch_next(&ahead_v);
            EITHER(integers, dot_integer_block(acc, block, scale, q, rows),
                   dot_block(acc, block, scale, q, format, rows));
            EACH(i, CELLS_AT_ONCE) block[i] += step;
        }
        float *scores = n->scores + c;
        EACH(r, rows)
            vec_store_sums(scores + r * NARROW_TILE, acc[r][0], acc[r][1], acc[r][2], acc[r][3]);
    }
    n->k.at = ahead_k.at;
    n->v.at = ahead_v.at;
}

INLINE void dot_format(bundle *n, const reader *k, const bool integers, const enum format format) {
    WITH_COUNT(n->rows, BUNDLE, dot_rows, n, k, format, integers);
}

/* scores = q . k, without k's shifts and in the rows' units */
APART void dot_bundle(bundle *n, const reader *k) {
    EITHER(k->integers, dot_format(n, k, true, AS_LEVELS),
           WITH_FORMAT(k->format, dot_format, n, k, false));
}

/* scaled = one row's weights times a block's scales. Returns what the block's shifts add up to. */
INLINE float scale_weights(const reader *v, int64_t b, const float *weights, float *scaled) {
    const float *scale = v->scale + b * TILE, *shift = v->shift;
    EACH(i, NARROW_TILE / LANES)
        vec_store(scaled + i * LANES,
                  vec_mul(vec_load(weights + i * LANES), vec_load(scale + i * LANES)));
    if (!shift) return 0;
    vec sum = vec_all(0);
    EACH(i, NARROW_TILE / LANES)
        sum = vec_fma(vec_load(weights + i * LANES), vec_load(shift + b * TILE + i * LANES), sum);
    return vec_sum(sum);
}

INLINE void add_rows(bundle *n, const reader *v, const enum format format, const int rows) {
    const int64_t blocks = v->blocks, size = blocks * BLOCK, *offset = v->offset, cells = n->cells;
    float scaled[BUNDLE * NARROW_TILE], shift[BUNDLE], *out = n->acc;
    const float *factors = format == AS_LEVELS ? scaled : n->scores;
    const char *base = v->base;
    stream ahead_k = n->k, ahead_v = n->v;
    for (int64_t b = 0; b < blocks; b++, base += v->step) {
        if (format == AS_LEVELS)
            EACH(r, rows)
                shift[r] =
                    scale_weights(v, b, n->scores + r * NARROW_TILE, scaled + r * NARROW_TILE);
        for (int first = 0; first < PARTS; first += PARTS_AT_ONCE, out += PARTS_AT_ONCE * LANES) {
            vec acc[BUNDLE][PARTS_AT_ONCE];
            EACH(r, rows)
                EACH(i, PARTS_AT_ONCE) {
                    acc[r][i] = vec_load(out + r * size + i * LANES);
                    if (format == AS_LEVELS) acc[r][i] = vec_add(acc[r][i], vec_all(shift[r]));
                }
            for (int64_t c = 0; c < cells; c++) {
                const char *block = base + offset[c];
                vec factor[BUNDLE];
                prefetch_next(&ahead_k);
                prefetch_next(&ahead_v);
                EACH(r, rows) factor[r] = vec_all(factors[r * NARROW_TILE + c]);
                EACH(i, PARTS_AT_ONCE) {
                    const vec x = load_part(block, first + i, format);
                    EACH(r, rows) acc[r][i] = vec_accumulate(acc[r][i], x, factor[r]);
                }
            }
            EACH(r, rows)
                EACH(i, PARTS_AT_ONCE) vec_store(out + r * size + i * LANES, acc[r][i]);
        }
    }
    n->k.at = ahead_k.at;
    n->v.at = ahead_v.at;
}

INLINE void add_format(bundle *n, const reader *v, const enum format format) {
    WITH_COUNT(n->rows, BUNDLE, add_rows, n, v, format);
}

/* acc += weights . v */
APART void add_bundle(bundle *n, const reader *v) { WITH_FORMAT(v->format, add_format, n, v); }
