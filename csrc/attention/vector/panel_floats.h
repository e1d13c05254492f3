/* A panel's two products in f32. Both are one small matrix multiply that broadcasts cache values.
 */
#include "panel.h"

INLINE void stage_format(const staged *s, const enum format format) {
    const reader *r = s->from;
    const int64_t *offset = r->offset;
    const int cells = s->cells;
    for (int64_t b = 0; b < r->blocks; b++) {
        const char *base = r->base + b * r->step;
        const float *scale = r->scale + b * TILE, *shift = r->shift ? r->shift + b * TILE : NULL;
        float *out = s->values + b * TILE * BLOCK;
        for (int c = 0; c < cells; c++, out += BLOCK) {
            const char *block = base + offset[c];
            vec x[PARTS];
            EACH(part, PARTS) x[part] = load_part(block, part, format);
            if (format == AS_LEVELS)
                EACH(part, PARTS)
                    x[part] = vec_fma(x[part], vec_all(scale[c]), vec_all(shift ? shift[c] : 0));
            EACH(part, PARTS) vec_store(out + part * LANES, x[part]);
        }
    }
}

APART void stage_floats(const staged *s) { WITH_FORMAT(s->from->format, stage_format, s); }

/* acc[s] += the sum over i < depth of cache[s * across + i * along] * rows[i] */
INLINE void multiply_floats(vec acc[MAX_STRIP][MAX_VECTORS], const float *cache, const int across,
                            const int along, const float *rows, int64_t depth, const int vectors) {
    for (const float *end = rows + depth * vectors * LANES; rows < end;
         cache += along, rows += vectors * LANES) {
        vec r[MAX_VECTORS];
        EACH(w, vectors) r[w] = vec_load(rows + w * LANES);
        EACH(s, strip_of(vectors)) {
            const vec x = vec_all(cache[s * across]);
            EACH(w, vectors) acc[s][w] = vec_accumulate(acc[s][w], x, r[w]);
        }
    }
}

INLINE void score_floats_of(const panel *n, const staged *k, float *scores, const int vectors) {
    const int width = vectors * LANES, strip = strip_of(vectors);
    for (int c = 0; c < k->cells; c += strip, scores += strip * width) {
        vec acc[MAX_STRIP][MAX_VECTORS];
        EACH(s, strip)
            EACH(w, vectors) acc[s][w] = vec_all(0);
        prefetch_rows(n->ahead);
        for (int64_t d = 0; d < k->size; d += BLOCK)
            multiply_floats(acc, k->values + d * TILE + c * BLOCK, BLOCK, 1, n->q + d * width,
                            eke_min(BLOCK, k->size - d), vectors);
        EACH(s, strip)
            EACH(w, vectors) vec_store(scores + s * width + w * LANES, acc[s][w]);
    }
}

/* scores[cells] = k . q */
APART void score_floats(const panel *n, const staged *k, float *scores) {
    WITH_COUNT(n->vectors, FLOAT_VECTORS, score_floats_of, n, k, scores);
}

INLINE void add_floats_of(const panel *n, const staged *v, const float *weights, const float *keep,
                          const int vectors) {
    const int width = vectors * LANES, strip = strip_of(vectors);
    for (int64_t d = 0; d < v->size; d += strip) {
        float *out = n->acc + d * width;
        vec acc[MAX_STRIP][MAX_VECTORS];
        prefetch_rows(n->ahead);
        EACH(s, strip)
            EACH(w, vectors)
                acc[s][w] =
                    vec_mul(vec_load(keep + w * LANES), vec_load(out + s * width + w * LANES));
        multiply_floats(acc, v->values + d / BLOCK * BLOCK * TILE + d % BLOCK, 1, BLOCK, weights,
                        v->cells, vectors);
        EACH(s, strip)
            EACH(w, vectors) vec_store(out + s * width + w * LANES, acc[s][w]);
    }
}

/* acc = acc * keep + weights[cells] . v */
APART void add_floats(const panel *n, const staged *v, const float *weights, const float *keep) {
    WITH_COUNT(n->vectors, FLOAT_VECTORS, add_floats_of, n, v, weights, keep);
}
