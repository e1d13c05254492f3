/* A panel's two products with a quantised cache, on pairs of 16-bit integers, of which one
 * instruction multiplies twice as many as it would floats. The cache's levels are used exactly. Q
 * is rounded once for each row, and the weights once for each block, with V's scales folded into
 * them.
 *
 * A pair takes the room of a float. K pairs neighbouring values, as [blocks][TILE][BLOCK / 2], and
 * V pairs neighbouring cells, as [blocks][TILE / 2][BLOCK]. No sum exceeds TILE * 2^7 * 2^15. */
#include "panel.h"

enum { PAIRS = BLOCK / 2 };

APART void stage_key_pairs(const staged *k) {
    const reader *r = k->from;
    const int64_t *offset = r->offset;
    const int cells = k->cells;
    for (int64_t b = 0; b < r->blocks; b++) {
        const char *base = r->base + b * r->step;
        float *out = k->values + b * TILE * PAIRS;
        for (int c = 0; c < cells; c++, out += PAIRS) {
            const char *block = base + offset[c];
            EACH(part, PARTS / 2)
                pairs_store(out + part * LANES, pairs_widen(block + 2 * LANES * part));
        }
    }
}

APART void stage_value_pairs(staged *v) {
    const reader *r = v->from;
    const int64_t *offset = r->offset;
    const int cells = v->cells;
    for (int64_t b = 0; b < r->blocks; b++) {
        const char *base = r->base + b * r->step;
        float *out = v->values + b * TILE * PAIRS;
        for (int c = 0; c < cells; c += 2, out += BLOCK) {
            const char *even = base + offset[c], *odd = base + offset[c + 1];
            EACH(part, PARTS)
                pairs_store(out + part * LANES,
                            pairs_interleave(even + part * LANES, odd + part * LANES));
        }
    }
    vec poison = vec_all(0);
    for (int c = 0; c < cells; c += LANES) {
        vec peak = vec_all(0);
        for (int64_t b = 0; b < r->blocks; b++) {
            const vec scale = vec_load(r->scale + b * TILE + c);
            peak = vec_max(peak, vec_abs(scale));
            poison = vec_fma(scale, vec_all(0), poison);
        }
        vec_store(v->peak + c, peak);
    }
    v->poison = vec_sum(poison);
}

INLINE void step_pairs(ints acc[MAX_STRIP][MAX_VECTORS], const float *cache, const int across,
                       const int along, const float *rows, const bool first, const int vectors) {
    EACH(i, STEPS) {
        pairs r[MAX_VECTORS];
        EACH(w, vectors) r[w] = pairs_load(rows + (i * vectors + w) * LANES);
        EACH(s, strip_of(vectors)) {
            const pairs x = pairs_all(cache + s * across + i * along);
            EACH(w, vectors) {
                const ints dot = pairs_dot(x, r[w]);
                acc[s][w] = first && i == 0 ? dot : ints_add(acc[s][w], dot);
            }
        }
    }
}

/* acc[s] = the sum over i < depth of cache[s * across + i * along] . rows[i] */
INLINE void multiply_pairs(ints acc[MAX_STRIP][MAX_VECTORS], const float *cache, const int across,
                           const int along, const float *rows, int64_t depth, const int vectors) {
    const float *end = rows + depth * vectors * LANES;
    step_pairs(acc, cache, across, along, rows, true, vectors);
    while ((rows += STEPS * vectors * LANES) < end)
        step_pairs(acc, cache += STEPS * along, across, along, rows, false, vectors);
}

INLINE void score_integers_of(const panel *n, const staged *k, float *scores, const int vectors) {
    const int width = vectors * LANES, strip = strip_of(vectors), cells = k->cells;
    const reader *r = k->from;
    for (int64_t b = 0; b < r->blocks; b++) {
        const float *q = n->q + b * PAIRS * width, *keys = k->values + b * TILE * PAIRS;
        const float *scale = r->scale + b * TILE;
        for (int c = 0; c < cells; c += strip) {
            ints acc[MAX_STRIP][MAX_VECTORS];
            float *out = scores + c * width;
            prefetch_rows(n->ahead);
            multiply_pairs(acc, keys + c * PAIRS, PAIRS, 1, q, PAIRS, vectors);
            if (b == 0)
                EACH(s, strip)
                    EACH(w, vectors)
                        vec_store(out + s * width + w * LANES,
                                  vec_mul(ints_to_vec(acc[s][w]), vec_all(scale[c + s])));
            else
                EACH(s, strip)
                    EACH(w, vectors)
                        vec_store(out + s * width + w * LANES,
                                  vec_fma(ints_to_vec(acc[s][w]), vec_all(scale[c + s]),
                                          vec_load(out + s * width + w * LANES)));
        }
        for (int c = 0; r->shift && c < cells; c++) {
            const vec shift = vec_all(r->shift[b * TILE + c]);
            float *out = scores + c * width;
            EACH(w, vectors)
                vec_store(out + w * LANES, vec_fma(shift, vec_load(n->sums + b * width + w * LANES),
                                                   vec_load(out + w * LANES)));
        }
    }
}

/* scores[cells] = k . q, in the query rows' units */
APART void score_integers(const panel *n, const staged *k, float *scores) {
    WITH_COUNT(n->vectors, UNFUSED_VECTORS, score_integers_of, n, k, scores);
}

/* Scales each row's weights so that the largest with any of V's scales fills 16 bits, and says in
 * `unit` what 1 then stands for. A hidden cell has weight 0, so its scale plays no part. */
INLINE void normalise_weights(const staged *v, float *weights, float *unit, const int vectors) {
    const int width = vectors * LANES, cells = v->cells;
    vec top[MAX_VECTORS];
    EACH(w, vectors) top[w] = vec_all(TINY);
    for (int c = 0; c < cells; c++)
        EACH(w, vectors)
            top[w] = vec_max(
                top[w], vec_mul(vec_load(weights + c * width + w * LANES), vec_all(v->peak[c])));
    EACH(w, vectors) {
        vec_store(unit + w * LANES, vec_fma(top[w], vec_all(1 / INT16_TOP), vec_all(v->poison)));
        top[w] = vec_div(vec_all(INT16_TOP), top[w]);
    }
    for (float *row = weights; row < weights + cells * width; row += width)
        EACH(w, vectors) vec_store(row + w * LANES, vec_mul(vec_load(row + w * LANES), top[w]));
}

/* rounded[cells / 2] = the weights times one block's scales. `shift` gets their sum with its
 * shifts. */
INLINE void round_weights(const staged *v, int64_t b, const float *weights, float *rounded,
                          float *shift, const int vectors) {
    const int width = vectors * LANES, cells = v->cells;
    const float *scale = v->from->scale + b * TILE, *shifts = v->from->shift;
    for (int c = 0; c < cells; c += 2, rounded += width) {
        const vec even = vec_all(scale[c]), odd = vec_all(scale[c + 1]), rounder = vec_all(ROUNDER);
        const float *row = weights + c * width;
        EACH(w, vectors)
            pairs_store(
                rounded + w * LANES,
                pairs_of_low_bits(vec_fma(vec_load(row + w * LANES), even, rounder),
                                  vec_fma(vec_load(row + width + w * LANES), odd, rounder)));
    }
    vec sum[MAX_VECTORS];
    EACH(w, vectors) sum[w] = vec_all(0);
    for (int c = 0; shifts && c < cells; c++)
        EACH(w, vectors)
            sum[w] = vec_fma(vec_load(weights + c * width + w * LANES),
                             vec_all(shifts[b * TILE + c]), sum[w]);
    EACH(w, vectors) vec_store(shift + w * LANES, sum[w]);
}

INLINE void add_integers_of(const panel *n, const staged *v, float *weights, const float *keep,
                            const int vectors) {
    const int width = vectors * LANES, strip = strip_of(vectors);
    float unit[MAX_WIDTH], shift[MAX_WIDTH], *rounded = weights + TILE * MAX_WIDTH;
    float *out = n->acc;
    normalise_weights(v, weights, unit, vectors);
    for (int64_t b = 0; b < v->from->blocks; b++) {
        round_weights(v, b, weights, rounded, shift, vectors);
        for (int d = 0; d < BLOCK; d += strip, out += strip * width) {
            ints acc[MAX_STRIP][MAX_VECTORS];
            prefetch_rows(n->ahead);
            multiply_pairs(acc, v->values + b * TILE * PAIRS + d, 1, BLOCK, rounded, v->cells / 2,
                           vectors);
            EACH(w, vectors)
                EACH(s, strip) {
                    float *sum = out + s * width + w * LANES;
                    const vec x = vec_add(ints_to_vec(acc[s][w]), vec_load(shift + w * LANES));
                    vec_store(sum, vec_fma(x, vec_load(unit + w * LANES),
                                           vec_mul(vec_load(sum), vec_load(keep + w * LANES))));
                }
        }
    }
}

/* acc = acc * keep + weights[cells] . v. It overwrites the weights and half as much after them. */
APART void add_integers(const panel *n, const staged *v, float *weights, const float *keep) {
    WITH_COUNT(n->vectors, UNFUSED_VECTORS, add_integers_of, n, v, weights, keep);
}
