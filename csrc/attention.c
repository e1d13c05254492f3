/* The driver: checks a problem, hands its jobs to threads and merges their states. */
#include <math.h>
#include <string.h>

#include "kernel.h"

#ifdef _MSC_VER
#include <intrin.h>
#define TAKE_NEXT(counter) (_InterlockedIncrement(counter) - 1)
#else
#define TAKE_NEXT(counter) __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)
#endif

enum { CACHE_LINE = 64 };

/* The workspace is one scratch area for each thread, then the states: one for each job when
 * blocks are split and wait for a merge, else one for each thread. */
typedef struct {
    const eke_fa_problem *p;
    eke_fa_partition plan;
    int threads;
    int64_t state_rows, scratch_floats, state_floats;
    float *workspace;
    eke_fa_kernel kernel;
    long next_job;
} task;

static task lay_out(const eke_fa_problem *p, int threads) {
    task t = {.p = p, .plan = eke_fa_plan(p, threads)};
    t.threads = (int)eke_min(threads, t.plan.blocks * t.plan.splits);
    t.state_rows = eke_round_up(t.plan.block_heads * t.plan.block_tokens * group_size(p), MAX_LANES);
    t.scratch_floats = scratch_floats(p, t.state_rows);
    t.state_floats = t.state_rows * (p->dv + 2);
    return t;
}

static eke_fa_state state_at(const task *t, int64_t index) {
    float *base = t->workspace + t->threads * t->scratch_floats + index * t->state_floats;
    return (eke_fa_state){base, base + t->state_rows, base + 2 * t->state_rows};
}

static bool is_hidden(const eke_fa_problem *p, const eke_fa_job *job, int64_t cell) {
    for (int64_t token = job->token_end; token-- > job->token;)
        if (mask_row(p, job->seq, token)[cell] != HIDDEN) return false;
    return true;
}

/* Shares out only the span that the mask leaves, or a window would all fall to one thread. */
static void take_share(const eke_fa_problem *p, eke_fa_job *job, int64_t split, int64_t splits) {
    int64_t first = job->cell, end = job->cell_end;
    while (p->mask.data && first < end && is_hidden(p, job, end - 1)) end--;
    while (p->mask.data && first < end && is_hidden(p, job, first)) first++;
    job->cell = first + (end - first) * split / splits;
    job->cell_end = first + (end - first) * (split + 1) / splits;
}

/* Writes a block's output from the `splits` consecutive states that start at `first`. */
static void finish(const task *t, const eke_fa_job *block, int64_t first) {
    const eke_fa_problem *p = t->p;
    const int64_t end = first + t->plan.splits, rows = job_rows(p, block);
    for (int64_t row = 0; row < rows; row++) {
        float max = NO_SCORE, sum = 0;
        for (int64_t s = first; s < end; s++) max = fmaxf(max, state_at(t, s).max[row]);
        float *restrict out = query_row(p, &p->out, block, row);
        memset(out, 0, (size_t)p->dv * sizeof *out);
        for (int64_t s = first; s < end; s++) {
            const eke_fa_state state = state_at(t, s);
            const float weight = exp2f(state.max[row] - max);
            const float *restrict acc = state.acc + row * p->dv;
            sum += weight * state.sum[row];
            for (int64_t d = 0; d < p->dv; d++) out[d] += weight * acc[d];
        }
        const float inverse = sum == 0 ? 0 : 1 / sum;
        for (int64_t d = 0; d < p->dv; d++) out[d] *= inverse;
    }
}

/* Threads take jobs as they come free. A job's result does not depend on who runs it. */
static void work(void *arg, int thread) {
    task *t = arg;
    const int64_t splits = t->plan.splits;
    for (int64_t index; (index = TAKE_NEXT(&t->next_job)) < t->plan.blocks * splits;) {
        eke_fa_job job = eke_fa_block(t->p, &t->plan, index / splits);
        if (splits > 1) take_share(t->p, &job, index % splits, splits);
        const eke_fa_state state = state_at(t, splits > 1 ? index : thread);
        for (int64_t row = 0; row < t->state_rows; row++) state.max[row] = NO_SCORE;
        memset(state.sum, 0, (size_t)(t->state_floats - t->state_rows) * sizeof(float));
        t->kernel(t->p, &job, state, t->workspace + thread * t->scratch_floats);
        if (splits == 1) finish(t, &job, thread);
    }
}

static bool is_cache_type(int64_t type) { return type == EKE_FA_F16 || type == EKE_FA_Q8_0; }

static bool is_head_size(int64_t size) {
    return size > 0 && size <= MAX_HEAD_SIZE && size % BLOCK == 0;
}

int eke_fa_interface(void) { return EKE_FA_INTERFACE; }

const char *eke_fa_decline_reason(const eke_fa_problem *p) {
    if (p->n_seq < 1 || p->n_head < 1 || p->n_head_kv < 1 || p->n_token < 1 || p->n_cell < 1)
        return "an empty dimension";
    if (p->n_head % p->n_head_kv) return "query heads that are not a multiple of the KV heads";
    if (!is_head_size(p->dk) || !is_head_size(p->dv))
        return "a head size that is not a multiple of 32 up to 512";
    if (!is_cache_type(p->k.type) || !is_cache_type(p->v.type))
        return "a cache type other than f16 and q8_0";
    if (p->q.type != EKE_FA_F32 || p->out.type != EKE_FA_F32 || p->mask.type != EKE_FA_F16)
        return "queries that are not f32 or a mask that is not f16";
    return NULL;
}

size_t eke_fa_workspace_bytes(const eke_fa_problem *p, int threads) {
    const task t = lay_out(p, threads);
    const int64_t states = t.plan.splits > 1 ? t.plan.blocks * t.plan.splits : t.threads;
    const int64_t floats = t.threads * t.scratch_floats + states * t.state_floats;
    return (size_t)floats * sizeof(float) + CACHE_LINE;
}

void eke_fa_run(const eke_fa_problem *p, const eke_fa_options *options) {
    task t = lay_out(p, options->threads);
    const eke_fa_isa *isa = eke_fa_find_isa(options->isa);
    const size_t misaligned = (uintptr_t)options->workspace % CACHE_LINE;
    t.workspace = (float *)((char *)options->workspace + CACHE_LINE - misaligned);
    t.kernel = t.plan.decode ? isa->decode : isa->prefill;

    const eke_fa_runner runner = options->runner ? options->runner : eke_fa_spawn_threads;
    if (t.threads == 1)
        work(&t, 0);
    else
        runner(options->runner_context, t.threads, work, &t);

    for (int64_t b = 0; t.plan.splits > 1 && b < t.plan.blocks; b++) {
        const eke_fa_job block = eke_fa_block(p, &t.plan, b);
        finish(&t, &block, b * t.plan.splits);
    }
}
