/* What the driver (attention.c) and the kernels (scalar.c, vector/) share. */
#ifndef EKE_KERNEL_H
#define EKE_KERNEL_H

#include "partition.h"

enum {
    BLOCK = 32, /* values in a q8_0 block; head sizes are multiples of it */
    Q8_0_BLOCK_BYTES = 34,
    MAX_HEAD_SIZE = 512,
    TILE = 64,       /* cells that a kernel takes at a time, at most */
    MAX_LANES = 16,  /* floats in the widest vector that scratch memory allows for */
    HIDDEN = 0xFC00, /* -inf as f16 */
};

/* Scores are kept in base 2, where the exponential is cheapest. */
#define LOG2_E 1.44269504f
/* The running maximum starts finite, so that a hidden cell gives -inf and never inf - inf. */
#define NO_SCORE (-1e30f)

/* The online softmax of a job's query rows, ordered [KV head][token][query head of the group].
 * A row's output is acc / sum, where sum adds up 2^(score - max) and acc the V rows so weighted. */
typedef struct {
    float *max; /* [rows] */
    float *sum; /* [rows] */
    float *acc; /* [rows][dv] */
} eke_fa_state;

/* Folds the job's cells into a state that arrives empty. */
typedef void (*eke_fa_kernel)(const eke_fa_problem *, const eke_fa_job *, eke_fa_state,
                              float *scratch);

typedef struct {
    const char *name;
    eke_fa_kernel decode, prefill;
} eke_fa_isa;

extern const eke_fa_isa eke_fa_scalar, eke_fa_avx2;

/* The index-th best instruction set of this CPU, or NULL. */
const eke_fa_isa *eke_fa_find_isa(int index);

void eke_fa_spawn_threads(void *context, int threads, eke_fa_work work, void *arg);

/* Enough for any kernel: Q, the output, a tile each of K, V, mask and scores, and row statistics. */
static inline int64_t scratch_floats(const eke_fa_problem *p, int64_t rows) {
    return (eke_round_up(rows, MAX_LANES) + TILE) * (p->dk + p->dv + 2 * TILE + 2);
}

static inline char *row_at(const eke_fa_tensor *t, int64_t seq, int64_t head, int64_t row) {
    return (char *)t->data + seq * t->seq_stride + head * t->head_stride + row * t->row_stride;
}

static inline const uint16_t *mask_row(const eke_fa_problem *p, int64_t seq, int64_t token) {
    return (const uint16_t *)row_at(&p->mask, seq, 0, token);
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

/* Where a row of the job's state is in Q or in the output. */
static inline float *query_row(const eke_fa_problem *p, const eke_fa_tensor *t,
                               const eke_fa_job *job, int64_t row) {
    const int64_t kv_head = job->head + row / rows_per_head(p, job);
    const int64_t head = kv_head * group_size(p) + row % group_size(p);
    return (float *)row_at(t, job->seq, head, token_of(p, job, row));
}

#endif
