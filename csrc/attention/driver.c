/* The driver: hands a problem's jobs to threads and merges their states into the output. */
#include <string.h>

#include "../core/atomics.h"
#include "kernel.h"

enum { WORTH_THREADS = 1 << 16 }; /* values that a pass must handle to repay waking them */

typedef struct {
    const eke_fa_problem *p;
    const eke_fa_options *options;
    eke_attend *attend;
    eke_fa_partition plan;
    int threads;
    int64_t state_rows, state_floats, scratch_floats;
    /* The workspace, in order: */
    eke_fa_job *spans; /* [plan.spans], with their masks surveyed */
    float *states;     /* one for each thread, then one for each job if they wait for a merge */
    float *scratch;    /* one area for each thread */
    size_t span_bytes, state_bytes;
    long non_finite_rows;
} task;

static task lay_out(const eke_fa_problem *p, int threads) {
    task t = {.p = p, .plan = eke_fa_plan(p, threads)};
    const int64_t jobs = t.plan.blocks * t.plan.splits, rows = t.plan.block_tokens * group_size(p);
    t.threads = (int)eke_min(threads, jobs);
    t.state_rows = eke_round_up(t.plan.block_heads * rows, MAX_LANES);
    t.state_floats = t.state_rows * (whole_blocks(p->dv) + 2);
    t.scratch_floats = scratch_floats(p, t.plan.block_heads, rows);
    const int64_t states = t.threads + (t.plan.splits > 1 ? jobs : 0);
    t.span_bytes = (size_t)eke_round_up(t.plan.spans * (int64_t)sizeof *t.spans, CACHE_LINE);
    t.state_bytes = (size_t)(states * t.state_floats) * sizeof(float);
    return t;
}

static eke_fa_state state_at(const task *t, int64_t index) {
    float *base = t->states + index * t->state_floats;
    return (eke_fa_state){base, base + t->state_rows, base + 2 * t->state_rows};
}

static eke_fa_job block_at(const task *t, int64_t index) {
    eke_fa_job block = t->spans[index % t->plan.spans];
    block.head = eke_fa_block(t->p, &t->plan, index).head;
    block.head_end = block.head + t->plan.block_heads;
    return block;
}

static bool all_finite(const float *values, int64_t count) {
    uint32_t carries = 0; /* only an exponent of all ones carries into the sign bit */
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        carries |= (bits & 0x7F800000) + 0x00800000;
    }
    return !(carries >> 31);
}

/* Writes one row of a block's output from the states numbered [first, end). */
static void finish_row(task *t, const eke_fa_job *block, int64_t row, int64_t first, int64_t end) {
    const eke_fa_problem *p = t->p;
    const int64_t dv = p->dv;
    const float sink = p->sinks ? p->sinks[head_of(p, block, row)] * LOG2_E : -INFINITY;
    float max = sink;
    for (int64_t s = first; s < end; s++) max = fmaxf(max, state_at(t, s).max[row]);
    float sum = p->sinks ? exp2f(sink - max) : 0;
    for (int64_t s = first; s < end; s++)
        sum += exp2f(state_at(t, s).max[row] - max) * state_at(t, s).sum[row];

    float *restrict out = query_row(p, &p->out, block, row);
    memset(out, 0, (size_t)dv * sizeof *out);
    for (int64_t s = first; sum != 0 && s < end; s++) {
        const float share = exp2f(state_at(t, s).max[row] - max) / sum;
        const float *restrict acc = state_at(t, s).acc + row * whole_blocks(dv);
        for (int64_t d = 0; d < dv; d++) out[d] += share * acc[d];
    }
    if (!all_finite(out, dv)) atomic_add(&t->non_finite_rows, 1);
}

static void attend(const task *t, int thread, const eke_fa_job *job, eke_fa_state state) {
    const int64_t rows = job_rows(t->p, job);
    for (int64_t row = 0; row < rows; row++) state.max[row] = NO_SCORE, state.sum[row] = 0;
    memset(state.acc, 0, (size_t)(rows * whole_blocks(t->p->dv)) * sizeof *state.acc);
    const int64_t read = t->attend(t->p, job, state, t->scratch + thread * t->scratch_floats);
    if (t->options->observer) t->options->observer(thread, job, read);
}

static void attend_and_finish(task *t, int thread, const eke_fa_job *job) {
    attend(t, thread, job, state_at(t, thread));
    for (int64_t row = job_rows(t->p, job); row--;) finish_row(t, job, row, thread, thread + 1);
}

/* The steps, each of which does the index-th piece of one pass. No result depends on the thread. */

static void survey(task *t, int thread, int64_t index) {
    (void)thread;
    t->spans[index] = eke_fa_block(t->p, &t->plan, index);
    eke_fa_survey_mask(t->p, &t->spans[index]);
}

static void run_job(task *t, int thread, int64_t index) {
    const int64_t splits = t->plan.splits, split = index % splits;
    eke_fa_job job = block_at(t, index / splits);
    const int64_t first = job.cell, cells = job.cell_end - first;
    job.cell = first + cells * split / splits;
    job.cell_end = first + cells * (split + 1) / splits;
    if (splits == 1)
        attend_and_finish(t, thread, &job);
    else
        attend(t, thread, &job, state_at(t, t->threads + index));
}

static void merge(task *t, int thread, int64_t index) {
    (void)thread;
    const int64_t number = index / t->state_rows, row = index % t->state_rows;
    const int64_t first = t->threads + number * t->plan.splits;
    const eke_fa_job block = block_at(t, number);
    if (row < job_rows(t->p, &block)) finish_row(t, &block, row, first, first + t->plan.splits);
}

/* Tokens share the cells that any of them sees, and 0 * NaN is NaN. Alone, a token reads only its
 * own, so what is still not finite after this is the true answer. */
static void redo_alone(task *t, int thread, int64_t index) {
    const eke_fa_problem *p = t->p;
    const int64_t token = index % p->n_token, head = index / p->n_token % p->n_head_kv;
    const eke_fa_job job = {.seq = index / p->n_token / p->n_head_kv,
                            .head = head,
                            .head_end = head + 1,
                            .token = token,
                            .token_end = token + 1,
                            .cell_end = p->n_cell};
    bool finite = true;
    for (int64_t row = 0; row < group_size(p); row++)
        finite &= all_finite(query_row(p, &p->out, &job, row), p->dv);
    if (!finite) attend_and_finish(t, thread, &job);
}

typedef void (*step)(task *, int thread, int64_t index);

typedef struct {
    task *t;
    step step;
    int teams;
    int64_t team_steps;
    long taken[EKE_MAX_THREADS]; /* by each team */
} pass;

static void take_steps(pass *s, int team, int thread) {
    for (int64_t next; (next = atomic_add(&s->taken[team], 1)) < s->team_steps;)
        s->step(s->t, thread, team * s->team_steps + next);
}

static void join_team(void *arg, int thread) {
    pass *s = arg;
    take_steps(s, thread * s->teams / s->t->threads, thread);
}

static void run_pass(task *t, step step, int64_t steps, int teams, bool threaded) {
    pass s = {t, step, teams, steps / teams, {0}};
    if (threaded && t->threads > 1) eke_fork(&t->options->team, t->threads, join_team, &s);
    /* All that is left is the work of threads that never started. */
    for (int team = 0; team < teams; team++) take_steps(&s, team, 0);
}

/* Whether the mask leaves so little, as in an almost empty cache, that one thread is quicker. */
static bool is_tiny(const task *t) {
    const eke_fa_problem *p = t->p;
    int64_t scores = 0;
    for (const eke_fa_job *span = t->spans; span < t->spans + t->plan.spans; span++)
        scores += (span->cell_end - span->cell) * (span->token_end - span->token) * p->n_head;
    return p->split <= EKE_FA_NO_HEAD_SPLIT && scores * (p->dk + p->dv) < 2 * WORTH_THREADS;
}

size_t eke_fa_workspace_bytes(const eke_fa_problem *p, int threads) {
    const task t = lay_out(p, threads);
    const size_t scratch_bytes = (size_t)(t.threads * t.scratch_floats) * sizeof(float);
    return CACHE_LINE + t.span_bytes + t.state_bytes + scratch_bytes;
}

void eke_fa_run(const eke_fa_problem *p, const eke_fa_options *options) {
    task t = lay_out(p, options->team.threads);
    char *aligned = eke_aligned(options->team.scratch);
    t.options = options;
    t.attend = eke_find_attend(options->team.isa);
    t.spans = (eke_fa_job *)aligned;
    t.states = (float *)(aligned + t.span_bytes);
    t.scratch = (float *)(aligned + t.span_bytes + t.state_bytes);

    const int64_t tokens = p->n_seq * p->n_token;
    run_pass(&t, survey, t.plan.spans, 1, t.plan.spans > 1 && tokens * p->n_cell > WORTH_THREADS);
    if (is_tiny(&t)) t.plan.splits = t.threads = t.plan.teams = 1;
    const int64_t jobs = t.plan.blocks * t.plan.splits;
    run_pass(&t, run_job, jobs, t.plan.teams, true);
    if (t.plan.splits > 1)
        run_pass(&t, merge, t.plan.blocks * t.state_rows, 1, jobs * t.state_floats > WORTH_THREADS);
    if (t.non_finite_rows && p->mask.data && p->n_token > 1)
        run_pass(&t, redo_alone, tokens * p->n_head_kv, 1, true);
}
