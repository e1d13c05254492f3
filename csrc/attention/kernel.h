/* What the driver (driver.c) and the kernels (scalar.c, vector/) share. */
#ifndef EKE_KERNEL_H
#define EKE_KERNEL_H

#include <math.h>

#include "../core/cache_types.h"
#include "../core/ops.h"
#include "partition.h"

enum {
    MAX_HEAD_SIZE = 1024,
    TILE = 64,       /* cells that a kernel takes at a time, at most */
    HIDDEN = 0xFC00, /* -inf as f16 */
};

/* Scores are kept in base 2, where the exponential is cheapest. The running maximum starts finite,
 * so that a hidden cell gives -inf and never inf - inf. */
#define NO_SCORE (-1e30f)

/* The online softmax of a job's query rows, ordered [KV head][token][query head of the group].
 * A row's output is acc / sum, where sum adds up 2^(score - max) and acc the V rows so weighted. */
typedef struct {
    float *max; /* [rows] */
    float *sum; /* [rows] */
    float *acc; /* [rows][whole_blocks(dv)] */
} eke_fa_state;

/* Folds the job's cells into a state that arrives empty, and returns how many it read. Where a
 * cell is hidden from only some of the tokens, a NaN or infinity in it may make theirs NaN. */
typedef int64_t eke_attend(const eke_fa_problem *, const eke_fa_job *, eke_fa_state,
                           float *scratch);

/* The version for an instruction set that eke_fa_isa_name accepts. */
eke_attend *eke_find_attend(int isa);

/* Reads a call as a problem. Returns NULL, or what about it the kernel declines. */
const char *eke_fa_read_call(const eke_call *call, eke_fa_problem *p);

extern int eke_fa_default_split; /* of those problems */

/* Narrows the job's cells to those between the first and last that the mask shows to any of its
 * tokens, and finds the clear ones. */
void eke_fa_survey_mask(const eke_fa_problem *p, eke_fa_job *job);

static inline int64_t whole_blocks(int64_t size) { return eke_round_up(size, BLOCK); }

/* Enough for any kernel on `heads` heads of `rows` query rows each. It has no term for the cells.
 */
static inline int64_t scratch_floats(const eke_fa_problem *p, int64_t heads, int64_t rows) {
    const int64_t sizes = whole_blocks(p->dk) + whole_blocks(p->dv);
    const int64_t for_a_row = sizes + sizes / BLOCK + TILE, for_a_cell = 3 * sizes + 6 * MAX_LANES;
    return heads * eke_round_up(rows, MAX_LANES) * for_a_row + TILE * for_a_cell;
}

static inline char *row_at(const eke_fa_tensor *t, int64_t seq, int64_t head, int64_t row) {
    return (char *)t->data + seq * t->seq_stride + head * t->head_stride + row * t->row_stride;
}

static inline const uint16_t *mask_row(const eke_fa_problem *p, int64_t seq, int64_t token) {
    return (const uint16_t *)row_at(&p->mask, seq, 0, token);
}

/* The row of K and V that holds a cell, or a negative number. */
static inline int64_t cache_row(const eke_fa_problem *p, int64_t seq, int64_t cell) {
    if (!p->row_list) return cell;
    const int64_t row = p->row_list[seq * p->n_cell + cell];
    return row < p->n_row ? row : -1;
}

static inline int64_t group_size(const eke_fa_problem *p) { return p->n_head / p->n_head_kv; }

static inline int64_t rows_per_head(const eke_fa_problem *p, const eke_fa_job *job) {
    return (job->token_end - job->token) * group_size(p);
}

static inline int64_t job_rows(const eke_fa_problem *p, const eke_fa_job *job) {
    return (job->head_end - job->head) * rows_per_head(p, job);
}

static inline int64_t token_of(const eke_fa_problem *p, const eke_fa_job *job, int64_t row) {
    return job->token + row % rows_per_head(p, job) / group_size(p);
}

/* The query head of a row of the job's state. */
static inline int64_t head_of(const eke_fa_problem *p, const eke_fa_job *job, int64_t row) {
    return (job->head + row / rows_per_head(p, job)) * group_size(p) + row % group_size(p);
}

/* Where a row of the job's state is in Q or in the output. */
static inline float *query_row(const eke_fa_problem *p, const eke_fa_tensor *t,
                               const eke_fa_job *job, int64_t row) {
    return (float *)row_at(t, job->seq, head_of(p, job, row), token_of(p, job, row));
}

/* ALiBi: slopes fall geometrically over the largest power of two of the heads, and the other heads
 * take the half steps between. */
static inline float slope_of(const eke_fa_problem *p, int64_t head) {
    if (!(p->max_bias > 0)) return 1;
    int64_t most = 1;
    while (2 * most <= p->n_head) most *= 2;
    const float steps = head < most ? (float)head + 1 : (float)(head - most) + 0.5f;
    return exp2f(-p->max_bias * steps / (float)most);
}

#endif
