/* Traffic model, for a cache of C bytes and T threads.
 *
 * Decode is bound by memory. A job takes every head over a range of cells, which is one contiguous
 * run of llama.cpp's cache, so C is read once and each thread reads C / T.
 *
 * Prefill is bound by arithmetic. A job takes one KV head and a block of tokens, and converts that
 * head's cells to f32 once for all its query rows. The cache is read n_token / block_tokens times,
 * so blocks are as tall as leaves every thread several jobs to even out a causal mask. */
#include "partition.h"

enum {
    DECODE_MAX_ROWS = 12,
    TALL_BLOCK_ROWS = 192,
    SHORT_BLOCK_ROWS = 48,
    JOBS_PER_THREAD = 4,
    MIN_SPLIT_CELLS = 64,
};

bool eke_fa_is_decode(const eke_fa_problem *p) {
    return p->n_token == 1 || p->n_token * (p->n_head / p->n_head_kv) <= DECODE_MAX_ROWS;
}

eke_fa_partition eke_fa_plan(const eke_fa_problem *p, int threads) {
    eke_fa_partition plan = {eke_fa_is_decode(p), p->n_token, p->n_head_kv, p->n_seq, 1};
    const int64_t wanted = plan.decode || threads == 1 ? threads : threads * JOBS_PER_THREAD;
    if (!plan.decode) {
        const int64_t group = p->n_head / p->n_head_kv;
        plan.block_heads = 1;
        for (int64_t rows = TALL_BLOCK_ROWS; rows >= SHORT_BLOCK_ROWS; rows /= 2) {
            plan.block_tokens = eke_min(p->n_token, eke_max(1, rows / group));
            plan.blocks = p->n_seq * p->n_head_kv * eke_div_up(p->n_token, plan.block_tokens);
            if (plan.blocks >= wanted) break;
        }
    }
    const int64_t most = eke_max(1, p->n_cell / MIN_SPLIT_CELLS);
    plan.splits = eke_min(eke_div_up(wanted, plan.blocks), most);
    return plan;
}

eke_fa_job eke_fa_block(const eke_fa_problem *p, const eke_fa_partition *plan, int64_t index) {
    const int64_t token_blocks = eke_div_up(p->n_token, plan->block_tokens);
    const int64_t head_blocks = p->n_head_kv / plan->block_heads;
    /* Late tokens see the most cells, so they go first and short jobs fill the gaps at the end. */
    const int64_t token = (token_blocks - 1 - index % token_blocks) * plan->block_tokens;
    const int64_t head = index / token_blocks % head_blocks * plan->block_heads;
    return (eke_fa_job){
        .seq = index / token_blocks / head_blocks,
        .head = head,
        .head_end = head + plan->block_heads,
        .token = token,
        .token_end = eke_min(token + plan->block_tokens, p->n_token),
        .cell = 0,
        .cell_end = p->n_cell,
    };
}
