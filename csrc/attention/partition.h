/* How one problem is cut into jobs: a pure function of its shape and the thread count. */
#ifndef EKE_PARTITION_H
#define EKE_PARTITION_H

#include "../core/inline.h"
#include "eke_attention.h"

enum { MAX_BATCH_TOKENS = 16 }; /* more is prefill */

/* A block is some tokens of one sequence, for some KV heads and all their query heads. Each block
 * is `splits` jobs, which share out its cells and are merged afterwards. The blocks are in order of
 * head, and each of the `teams` of threads owns an equal run of them. */
typedef struct {
    int64_t block_tokens, block_heads;
    int64_t
        spans; /* the blocks that differ in sequence or tokens, and so in mask; they come first */
    int64_t blocks, splits;
    int teams;
} eke_fa_partition;

eke_fa_partition eke_fa_plan(const eke_fa_problem *p, int threads);

/* One whole block, over all cells. */
eke_fa_job eke_fa_block(const eke_fa_problem *p, const eke_fa_partition *plan, int64_t index);

#endif
