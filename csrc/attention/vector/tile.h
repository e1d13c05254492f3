/* Finds the cells of one stretch of the cache that some token of the job can see. Others are never
 * read. */
#ifndef EKE_TILE_H
#define EKE_TILE_H

#include "../kernel.h"

enum { TILE_STEP = 32 };

typedef struct {
    int count, padded;    /* up to `padded`, a multiple of TILE_STEP, the first cell is repeated */
    bool biased;          /* whether the mask holds anything but 0 for these cells */
    int64_t row, row_end; /* of one head's query rows, those between which any sees the tile */
    int64_t start;
    int cell[TILE];       /* counted from `start`; set only when biased */
    int64_t stored[TILE]; /* the rows of K and V */
} tile;

static void read_mask(const eke_fa_problem *p, const eke_fa_job *job, int cells, tile *t) {
    uint16_t visible[TILE] = {0}, bits[TILE] = {0};
    if (p->mask.data) t->row = t->row_end, t->row_end = 0;
    for (int64_t token = job->token; p->mask.data && token < job->token_end; token++) {
        const uint16_t *mask = mask_row(p, job->seq, token) + t->start;
        uint16_t sees = 0;
        for (int c = 0; c < cells; c++) {
            sees |= mask[c] ^ HIDDEN;
            visible[c] |= mask[c] ^ HIDDEN;
            bits[c] |= mask[c];
        }
        if (!sees) continue;
        t->row = eke_min(t->row, (token - job->token) * group_size(p));
        t->row_end = (token - job->token + 1) * group_size(p);
    }
    int count = 0;
    for (int c = 0; c < cells; c++) {
        const int64_t stored = cache_row(p, job->seq, t->start + c);
        if (stored < 0 || (p->mask.data && !visible[c])) continue;
        t->cell[count] = c;
        t->stored[count++] = stored;
        t->biased |= bits[c] != 0;
    }
    t->count = count;
}

/* Returns whether any of the `height` cells from `start` on is visible. */
static bool find_tile(const eke_fa_problem *p, const eke_fa_job *job, int64_t start, int height,
                      tile *t) {
    const int cells = (int)eke_min(height, job->cell_end - start);
    t->start = start;
    t->count = cells;
    t->biased = false;
    t->row = 0;
    t->row_end = rows_per_head(p, job);
    if (!p->row_list && job->clear <= start && start + cells <= job->clear_end)
        for (int c = 0; c < cells; c++) t->stored[c] = start + c;
    else
        read_mask(p, job, cells, t);
    t->padded = (int)eke_round_up(t->count, TILE_STEP);
    for (int c = t->count; c < t->padded; c++) t->stored[c] = t->stored[0];
    return t->count > 0;
}

/* One query row's mask for the tile's cells, `step` apart. */
INLINE void copy_bias(const eke_fa_problem *p, const eke_fa_job *job, const tile *t, int64_t row,
                      uint16_t *bias, int64_t step) {
    const uint16_t *mask = mask_row(p, job->seq, token_of(p, job, row)) + t->start;
    for (int c = 0, count = t->count; c < count; c++) bias[c * step] = mask[t->cell[c]];
}

#endif
