/* A product with f32 weights, such as a mixture's router. The inputs are in[0], [columns][rows],
 * and in[1], [columns][any shape]. Lanes hold columns here, since nothing has to be decoded. */
#include "../simd/simd.h"

enum { ROWS = 4, TOKENS = 3, JOB_ROWS = 16, JOB_TOKENS = 4 * TOKENS };

INLINE void multiply_tile(const eke_call *call, int64_t row, int64_t token, const int tokens) {
    const eke_tensor *weights = &call->in[0];
    const int64_t rows = weights->extent[1];
    const float *w[ROWS], *x[TOKENS];
    vec sums[TOKENS][ROWS];
    EACH(r, ROWS) w[r] = float_row(weights, eke_min(row + r, rows - 1));
    EACH(t, tokens) {
        x[t] = float_row(&call->in[1], token + t);
        EACH(r, ROWS) sums[t][r] = vec_all(0);
    }
    uintptr_t ahead = (uintptr_t)w[0] + ROWS * (uintptr_t)weights->stride[1];
    for (int64_t c = 0; c < weights->extent[0]; c += LANES, ahead += ROWS * sizeof(vec)) {
        vec own[TOKENS];
        if (tokens == 1)
            EACH(i, (int)eke_div_up(ROWS * sizeof(vec), CACHE_LINE))
                prefetch((const char *)ahead + i * CACHE_LINE);
        EACH(t, tokens) own[t] = vec_load(x[t] + c);
        EACH(r, ROWS) {
            const vec weight = vec_load(w[r] + c);
            EACH(t, tokens) sums[t][r] = vec_accumulate(sums[t][r], weight, own[t]);
        }
    }
    EACH(t, tokens) {
        float totals[ROWS], *out = float_row(&call->out[0], token + t) + row;
        vec_store_sums(totals, sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
        for (int64_t r = 0; r < eke_min(ROWS, rows - row); r++) out[r] = totals[r];
    }
}

static void run_job(void *self, int thread, int64_t index) {
    (void)thread;
    const eke_call *call = self;
    const int64_t rows = call->in[0].extent[1], parts = eke_div_up(rows, JOB_ROWS);
    const int64_t first_row = index % parts * JOB_ROWS, first = index / parts * JOB_TOKENS;
    const int64_t end = eke_min(first + JOB_TOKENS, row_count(&call->in[1]));
    for (int64_t row = first_row; row < eke_min(first_row + JOB_ROWS, rows); row += ROWS)
        for (int64_t token = first; token < end; token += TOKENS)
            WITH_COUNT(eke_min(end - token, TOKENS), TOKENS, multiply_tile, call, row, token);
}

static void run(const eke_call *call, const eke_team *team) {
    const int64_t tokens = row_count(&call->in[1]);
    const int64_t jobs =
        eke_div_up(call->in[0].extent[1], JOB_ROWS) * eke_div_up(tokens, JOB_TOKENS);
    eke_for(team, jobs, tokens * value_count(&call->in[0]), run_job, (void *)call);
}

static const char *decline(const eke_call *call) {
    const eke_tensor *w = &call->in[0], *x = &call->in[1], *out = &call->out[0];
    if (!has_float_rows(w) || !has_float_rows(x) || !has_float_rows(out)) return "this weight type";
    if (row_count(w) != w->extent[1] || present(&call->in[3])) return "more than one matrix";
    if (w->extent[0] % MAX_LANES) return "columns that are not a multiple of 16";
    return call->parameter[1].bits || has_parameters_from(call, 4) ? "an unknown parameter" : NULL;
}

DEFINE_OP(router, decline, NULL, run);
