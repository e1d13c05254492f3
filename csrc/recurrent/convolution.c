/* The short causal convolution of a recurrent layer: out[t][c] is the sum over the taps i of
 * x[c][t + i] * weights[c][i], and its SiLU if the call's first parameter is 1.
 *
 * in[0] is [taps - 1 + tokens][channels][sequences], in[1] is [taps][channels], and the output is
 * [channels][tokens][sequences]. A job transposes a tile of the input, so that lanes hold channels.
 */
#include "../core/exponential.h"

enum { MAX_TAPS = 8, CHANNELS = 64, STRIPS = CHANNELS / LANES, TOKENS = 64 };

/* to[i][strip] gets value i of each of the strip's rows. */
INLINE void transpose(vec to[][STRIPS], const char *from, int64_t stride, int64_t count) {
    int64_t offsets[LANES];
    EACH(lane, LANES) offsets[lane] = lane * stride;
    for (int strip = 0; strip < STRIPS; strip++, from += LANES * stride) {
        int64_t i = 0;
        for (words four[4]; i + 4 <= count; i += 4) {
            words_transpose(four, from + 4 * i, stride);
            EACH(j, 4) to[i + j][strip] = words_as_vec(four[j]);
        }
        for (; i < count; i++) to[i][strip] = words_as_vec(words_gather(from + 4 * i, offsets));
    }
}

static void run_job(void *self, int thread, int64_t index) {
    (void)thread;
    const eke_call *call = self;
    const eke_tensor *x = &call->in[0], *weights = &call->in[1], *out = &call->out[0];
    const int64_t taps = weights->extent[0];
    const int64_t channel = index * CHANNELS % out->extent[0],
                  sequence = index * CHANNELS / out->extent[0];
    vec w[MAX_TAPS][STRIPS], tile[TOKENS + MAX_TAPS][STRIPS];
    transpose(w, tensor_at(weights, channel, 0, 0), weights->stride[1], taps);
    for (int64_t first = 0; first < out->extent[1]; first += TOKENS) {
        const int64_t tokens = eke_min(TOKENS, out->extent[1] - first);
        transpose(tile, tensor_at(x, channel, sequence, 0) + 4 * first, x->stride[1],
                  taps - 1 + tokens);
        for (int64_t t = 0; t < tokens; t++) {
            float *row = (float *)tensor_at(out, first + t, sequence, 0) + channel;
            for (int strip = 0; strip < STRIPS; strip++) {
                vec sum = vec_all(0);
                for (int64_t i = 0; i < taps; i++)
                    sum = vec_fma(tile[t + i][strip], w[i][strip], sum);
                vec_store(row + strip * LANES, call->parameter[0].bits ? vec_silu(sum) : sum);
            }
        }
    }
}

static void run(const eke_call *call, const eke_team *team) {
    const eke_tensor *out = &call->out[0];
    eke_for(team, out->extent[0] / CHANNELS * out->extent[2], value_count(&call->in[0]), run_job,
            (void *)call);
}

static const char *decline(const eke_call *call) {
    const eke_tensor *x = &call->in[0], *weights = &call->in[1], *out = &call->out[0];
    if (!has_float_rows(x) || !has_float_rows(weights) || !has_float_rows(out))
        return "inputs that are not rows of f32";
    if (weights->extent[0] > MAX_TAPS) return "more than 8 taps";
    if (out->extent[0] % CHANNELS) return "channels that are not a multiple of 64";
    if (overlap(out, x)) return "an output that overlaps its input";
    return has_parameters_from(call, 1) ? "an unknown parameter" : NULL;
}

DEFINE_OP(convolution, decline, NULL, run);
