/* Prefetches the next tile while this one is computed. Memory streams fastest in address order,
 * from K and V at once, and at an even pace. The addresses are a guess, and any address is
 * harmless. */
#ifndef EKE_LOOKAHEAD_H
#define EKE_LOOKAHEAD_H

#include "tile.h"

typedef struct {
    uintptr_t at;
    int64_t step;
} stream;

/* One head's share of the next tile, a row at a time. */
typedef struct {
    stream k, v;
    int64_t k_bytes, v_bytes;
    int rows_left, rows_a_call;
} lookahead;

/* Whether the job's heads fill the cache's rows, as in llama.cpp, so that a tile is one run. */
INLINE bool is_one_run(const eke_fa_tensor *cache, const eke_fa_job *job, int64_t bytes) {
    const int64_t heads = job->head_end - job->head;
    return cache->row_stride == heads * bytes && (heads == 1 || cache->head_stride == bytes);
}

INLINE uintptr_t next_tile(const eke_fa_tensor *cache, const eke_fa_job *job, const tile *t) {
    const char *last = row_at(cache, job->seq, job->head, t->stored[t->count - 1]);
    return (uintptr_t)last + (uintptr_t)cache->row_stride;
}

/* Of one run, the job's head-th head takes the next piece instead of its own scattered rows. */
INLINE stream share_of(const eke_fa_tensor *cache, const eke_fa_job *job, const tile *t,
                       int64_t head, int height, int64_t bytes) {
    const bool one_run = is_one_run(cache, job, bytes);
    const int64_t skipped = head * (one_run ? height * bytes : cache->head_stride);
    return (stream){next_tile(cache, job, t) + (uintptr_t)skipped,
                    one_run ? bytes : cache->row_stride};
}

INLINE lookahead look_ahead(const eke_fa_problem *p, const eke_fa_job *job, const tile *t,
                            int64_t head, int height, int64_t calls) {
    const int64_t k_bytes = row_bytes(p->k.type, p->dk), v_bytes = row_bytes(p->v.type, p->dv);
    return (lookahead){share_of(&p->k, job, t, head, height, k_bytes),
                       share_of(&p->v, job, t, head, height, v_bytes),
                       k_bytes,
                       v_bytes,
                       height,
                       (int)eke_div_up(height, calls)};
}

INLINE void prefetch_next(stream *s) {
    prefetch((const char *)s->at);
    s->at += (uintptr_t)s->step;
}

INLINE void prefetch_row(stream *s, int64_t bytes) {
    for (uintptr_t line = s->at & ~(uintptr_t)63; line < s->at + (uintptr_t)bytes; line += 64)
        prefetch((const char *)line);
    s->at += (uintptr_t)s->step;
}

INLINE void prefetch_rows(lookahead *a) {
    for (int i = 0; a->rows_left && i < a->rows_a_call; i++, a->rows_left--) {
        prefetch_row(&a->k, a->k_bytes);
        prefetch_row(&a->v, a->v_bytes);
    }
}

#endif
