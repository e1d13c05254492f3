/* Traffic model, for a cache of C bytes, H KV heads and T threads.
 *
 *   split     a job takes                    a thread touches    all threads read
 *   by cell   all heads, a range of cells    C / T               C for each block of tokens
 *   by head   one head, a block of tokens    C / gcd(H, T)       the same
 *   by query  one head, a block of tokens    C                   the same
 *
 * Decode and small batches are one block of tokens, and are bound by memory. They go by cell, since
 * a range of cells is one contiguous run of llama.cpp's cache while a head is a slice of every row.
 * The price is a merge of T partial outputs, which grows with the query rows.
 *
 * Prefill is bound by arithmetic, and converts a head's cells once for all the rows of a block. So
 * blocks are as tall as leaves every thread several jobs to even out a causal mask. By head, teams
 * of T / gcd(H, T) threads keep to their own heads; by query, any thread takes any block. */
#include "partition.h"

#include <stdbool.h>

enum {
    MAX_MERGED_ROWS = 512,
    TALL_BLOCK_ROWS = 384,
    SHORT_BLOCK_ROWS = 48,
    JOBS_PER_THREAD = 4,
    MIN_SPLIT_CELLS = 64,
};

static int64_t gcd(int64_t a, int64_t b) { return b ? gcd(b, a % b) : a; }

static int choose_split(const eke_fa_problem *p) {
    if (p->split > EKE_FA_NO_HEAD_SPLIT) return p->split;
    const bool few_rows =
        p->n_token <= MAX_BATCH_TOKENS && p->n_token * p->n_head <= MAX_MERGED_ROWS;
    if (p->n_token == 1 || few_rows) return EKE_FA_BY_CELL;
    return p->split == EKE_FA_BEST_SPLIT ? EKE_FA_BY_HEAD : EKE_FA_BY_QUERY;
}

eke_fa_partition eke_fa_plan(const eke_fa_problem *p, int threads) {
    const int split = choose_split(p);
    const bool by_cell = split == EKE_FA_BY_CELL;
    eke_fa_partition plan = {
        .block_heads = by_cell ? p->n_head_kv : 1,
        .teams = split == EKE_FA_BY_HEAD ? (int)gcd(p->n_head_kv, threads) : 1,
    };
    const int64_t group = p->n_head / p->n_head_kv;
    const int64_t wanted = by_cell || plan.teams == threads ? threads : threads * JOBS_PER_THREAD;
    for (int64_t rows = TALL_BLOCK_ROWS; rows >= SHORT_BLOCK_ROWS; rows /= 2) {
        plan.block_tokens = eke_min(p->n_token, eke_max(1, rows / group));
        plan.spans = p->n_seq * eke_div_up(p->n_token, plan.block_tokens);
        plan.blocks = plan.spans * (p->n_head_kv / plan.block_heads);
        if (by_cell || plan.blocks >= wanted) break;
    }
    /* By cell, every block is shared by every thread, since sequences differ in length. */
    plan.splits = by_cell ? threads : eke_div_up(wanted, plan.blocks);
    plan.splits = eke_min(plan.splits, eke_max(1, p->n_cell / MIN_SPLIT_CELLS));
    return plan;
}

eke_fa_job eke_fa_block(const eke_fa_problem *p, const eke_fa_partition *plan, int64_t index) {
    const int64_t token_blocks = plan->spans / p->n_seq;
    /* Late tokens see the most cells, so they go first and short jobs fill the gaps at the end. */
    const int64_t token = (token_blocks - 1 - index % token_blocks) * plan->block_tokens;
    const int64_t head = index / plan->spans * plan->block_heads;
    return (eke_fa_job){
        .seq = index % plan->spans / token_blocks,
        .head = head,
        .head_end = head + plan->block_heads,
        .token = token,
        .token_end = eke_min(token + plan->block_tokens, p->n_token),
        .cell_end = p->n_cell,
    };
}
