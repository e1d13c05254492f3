/* The weighted sum of each token's experts. in[0] is [width][slots][tokens], in[1] is
 * [1][slots][tokens], and the output is [width][tokens]. It may overlap the weights. An output with
 * as many rows as in[0] gets each row times its weight, as a shared expert needs. */
#include <string.h>

#include "../simd/simd.h"

enum { PIECE = 4 * MAX_LANES };

typedef struct {
    const eke_call *call;
    const float *weights;
    int64_t slots;
} task;

static void add_token(void *self, int thread, int64_t token) {
    (void)thread;
    const task *t = self;
    const eke_tensor *experts = &t->call->in[0];
    const int64_t slots = t->slots;
    const char *first = (const char *)float_row(experts, token * slots);
    float *out = float_row(&t->call->out[0], token);
    for (int64_t i = 0; i < experts->extent[0]; i += 4 * LANES) {
        vec sums[4];
        EACH(j, 4) sums[j] = vec_all(0);
        for (int64_t slot = 0; slot < slots; slot++) {
            const float *row = (const float *)(first + slot * experts->stride[1]) + i;
            const vec weight = vec_all(t->weights[token * slots + slot]);
            EACH(j, 4) sums[j] = vec_fma(vec_load(row + j * LANES), weight, sums[j]);
        }
        EACH(j, 4) vec_store(out + i + j * LANES, sums[j]);
    }
}

static size_t scratch_bytes(const eke_call *call, int threads) {
    return (void)threads, (size_t)value_count(&call->in[1]) * sizeof(float) + CACHE_LINE;
}

static void run(const eke_call *call, const eke_team *team) {
    const size_t bytes = (size_t)value_count(&call->in[1]) * sizeof(float);
    const int64_t tokens = row_count(&call->out[0]);
    task t = {call, memcpy(eke_aligned(team->scratch), call->in[1].data, bytes),
              row_count(&call->in[0]) / tokens};
    eke_for(team, tokens, value_count(&call->in[0]), add_token, &t);
}

static const char *decline(const eke_call *call) {
    const eke_tensor *experts = &call->in[0], *weights = &call->in[1], *out = &call->out[0];
    if (!has_float_rows(experts) || !is_contiguous_floats(weights) || !has_float_rows(out) ||
        weights->extent[0] != 1 || row_count(weights) != row_count(experts) ||
        experts->extent[3] != 1 ||
        (row_count(out) != experts->extent[2] && row_count(out) != row_count(experts)))
        return "anything but a sum over experts";
    if (experts->extent[0] % PIECE) return "a width that is not a multiple of 64";
    return can_overwrite(out, experts) ? NULL : "an output that overlaps its input";
}

DEFINE_OP(expert_sum, decline, scratch_bytes, run);
