/* Multiplies one decoded span of two strips by several rows of activations. */
#ifndef EKE_TILE_H
#define EKE_TILE_H

#include "format.h"

enum {
    PANEL = 2 * LANES, /* rows of the matrix */
    /* A tile's running sums, and the levels and activations beside them, must fit the registers. */
    TILE = REGISTERS * sizeof(words) / sizeof(partial) >= 32 ? 6 : 4,
};

/* The weights that come next are prefetched at an even pace while this span is multiplied, so that
 * memory and arithmetic overlap. */
typedef struct {
    uintptr_t next, due;
    uintptr_t pace; /* bytes for each group of each row of activations */
} stream;

/* Row t of the activations is at base + offsets[t], and adds to sums[t][PANEL]. */
INLINE void multiply_tile(const format f, const unpacked w[2], int groups, const char *base,
                          const int32_t *offsets, float *sums, stream *ahead, const int rows) {
    const activations *x[TILE];
    words totals[TILE][2];
    EACH(t, rows) {
        x[t] = (const activations *)(base + offsets[t]);
        totals[t][0] = totals[t][1] = words_all(0);
    }
    for (int g = 0; g < groups; g++) {
        for (ahead->due += ahead->pace * rows; ahead->next < ahead->due; ahead->next += CACHE_LINE)
            prefetch((const char *)ahead->next);
        partial partials[TILE][2];
        EACH(t, rows) partials[t][0] = partials[t][1] = dot_start(words_all(0));
        EACH(step, f.group / 4) {
            const int at = g * (f.group / 4) + step;
            const words levels[2] = {w[0].levels[at], w[1].levels[at]};
            EACH(t, rows) {
                const words four = words_repeat(x[t]->levels + 4 * at);
                EACH(s, 2) {
                    partials[t][s] = add_step(f, partials[t][s], levels[s], four, x[t], g, step);
                    totals[t][s] = end_step(f, totals[t][s], partials[t][s], w[s].factors[g], step);
                }
            }
        }
        if (f.block == SPAN) continue;
        EACH(t, rows)
            EACH(s, 2) {
                float *sum = sums + t * PANEL + s * LANES;
                const vec more = add_block(vec_load(sum), totals[t][s], w[s].scales[g], x[t], g);
                vec_store(sum, f.minimums ? add_shift(more, w[s].shifts[g], x[t], g) : more);
            }
    }
    if (f.block != SPAN) return;
    EACH(t, rows)
        EACH(s, 2) {
            float *sum = sums + t * PANEL + s * LANES;
            const vec more = add_block(vec_load(sum), totals[t][s], w[s].scale, x[t], 0);
            vec_store(sum, f.minimums
                               ? add_minimums(f, more, w[s].minimums, w[s].minimum_scale, x[t])
                               : more);
        }
}

/* For two rows or more, in tiles of TILE, 3 and 2. Prefetches `bytes` from `next`. */
INLINE void multiply_span(const format f, const unpacked w[2], int columns, const char *base,
                          const int32_t *offsets, float *sums, int rows, uintptr_t next,
                          int bytes) {
    const int groups = f.block == SPAN ? SPAN / f.group : columns / f.group;
    stream ahead = {next, next, (uintptr_t)((bytes - 1) / (groups * rows) + 1)};
    int t = 0;
    for (; rows - t == TILE || rows - t > TILE + 1; t += TILE)
        multiply_tile(f, w, groups, base, offsets + t, sums + t * PANEL, &ahead, TILE);
    if ((rows - t) % 2) {
        multiply_tile(f, w, groups, base, offsets + t, sums + t * PANEL, &ahead, 3);
        t += 3;
    }
    for (; t < rows; t += 2)
        multiply_tile(f, w, groups, base, offsets + t, sums + t * PANEL, &ahead, 2);
}

#endif
