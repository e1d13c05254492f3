/* How one problem is cut into jobs: a pure function of its shape and the thread count. */
#ifndef EKE_PARTITION_H
#define EKE_PARTITION_H

#include <stdbool.h>

#include "eke_attention.h"

/* A block is some tokens of one sequence, for some KV heads and all their query heads. Each block
 * is `splits` jobs, which share out its cells and are merged afterwards. */
typedef struct {
    bool decode;
    int64_t block_tokens, block_heads;
    int64_t blocks, splits;
} eke_fa_partition;

/* Half-open ranges; the heads are KV heads. */
typedef struct {
    int64_t seq;
    int64_t head, head_end;
    int64_t token, token_end;
    int64_t cell, cell_end;
} eke_fa_job;

/* Too few query rows share a KV head to fill vector lanes with them. */
bool eke_fa_is_decode(const eke_fa_problem *p);

eke_fa_partition eke_fa_plan(const eke_fa_problem *p, int threads);

/* One whole block, over all cells. */
eke_fa_job eke_fa_block(const eke_fa_problem *p, const eke_fa_partition *plan, int64_t index);

static inline int64_t eke_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t eke_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t eke_div_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t eke_round_up(int64_t a, int64_t b) { return eke_div_up(a, b) * b; }

#endif
