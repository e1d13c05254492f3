/* The gated delta net. Each head keeps a square state S, and for each token:
 *
 *   S = exp(gate) * S;   S += beta * (v - S k) k^T;   out = S q / sqrt(size)
 *
 * The rows of S never meet, so a job keeps a few of them in L1 for all the tokens. It makes one
 * pass for a token, which updates them and takes their products with q and with the next token's k.
 * The decay is kept in a factor beside the state until that grows too small. */
#include <math.h>

#include "../simd/simd.h"

enum {
    Q,    /* [size][a divisor of the heads][tokens][sequences]; head h has row h % that */
    K,    /* the same */
    V,    /* [size][heads][tokens][sequences] */
    GATE, /* [1][heads][tokens][sequences] */
    BETA, /* the same */
    STATE /* [size][size][heads][sequences] */
};

/* out[0] is like V. out[1] is [size * size * heads][sequences][snapshots]: the state after the last
 * token, and after each one before it as far as there are tokens. It may be where STATE is. */

enum { ROWS = 4, JOB_ROWS = 32 };

typedef struct {
    const float *k, *q, *next_k;
    float factor;
    float deltas[JOB_ROWS], by_q[JOB_ROWS], by_next_k[JOB_ROWS];
} pass;

static void multiply_by_first_k(pass *p, const float *state, int64_t size) {
    for (int row = 0; row < JOB_ROWS; row += ROWS, state += ROWS * size) {
        vec sums[ROWS];
        EACH(r, ROWS) sums[r] = vec_all(0);
        for (int64_t i = 0; i < size; i += LANES) {
            EACH(line, (int)eke_div_up(ROWS * sizeof(vec), CACHE_LINE))
                prefetch(
                    (const char *)((uintptr_t)state + 4 * (uintptr_t)(2 * ROWS * size + ROWS * i)) +
                    line * CACHE_LINE);
            EACH(r, ROWS)
                sums[r] = vec_fma(vec_load(state + r * size + i), vec_load(p->next_k + i), sums[r]);
        }
        vec_store_sums(p->by_next_k + row, sums[0], sums[1], sums[2], sums[3]);
    }
}

INLINE void update(pass *p, const float *from, float *to, int64_t size, const bool scales) {
    const float *ks = p->k, *qs = p->q, *next_ks = p->next_k;
    const vec factor = vec_all(p->factor);
    for (int row = 0; row < JOB_ROWS; row += ROWS, from += ROWS * size, to += ROWS * size) {
        vec deltas[ROWS], by_q[ROWS], by_k[ROWS];
        EACH(r, ROWS) deltas[r] = vec_all(p->deltas[row + r]), by_q[r] = by_k[r] = vec_all(0);
        for (int64_t i = 0; i < size; i += LANES) {
            const vec k = vec_load(ks + i), q = vec_load(qs + i), next_k = vec_load(next_ks + i);
            EACH(r, ROWS) {
                const vec old = vec_load(from + r * size + i);
                const vec s = vec_accumulate(scales ? vec_mul(old, factor) : old, deltas[r], k);
                vec_store(to + r * size + i, s);
                by_q[r] = vec_accumulate(by_q[r], s, q);
                by_k[r] = vec_accumulate(by_k[r], s, next_k);
            }
        }
        vec_store_sums(p->by_q + row, by_q[0], by_q[1], by_q[2], by_q[3]);
        vec_store_sums(p->by_next_k + row, by_k[0], by_k[1], by_k[2], by_k[3]);
    }
}

static void run_job(void *self, int thread, int64_t index) {
    (void)thread;
    const eke_call *call = self;
    const eke_tensor *in = call->in, *states = &call->out[1];
    const int64_t size = in[V].extent[0], heads = in[V].extent[1], tokens = in[V].extent[2];
    const int64_t row = index * JOB_ROWS % size, head = index * JOB_ROWS / size % heads;
    const int64_t sequence = index * JOB_ROWS / size / heads, snapshots = states->extent[2];
    const int64_t shared = head % in[K].extent[1];
#define AT(tensor, head, token) ((float *)tensor_at(tensor, head, token, sequence))

    const float *from = (const float *)in[STATE].data + index * JOB_ROWS * size;
    const float root = 1 / sqrtf((float)size);
    float decay = 1; /* the true state is this times the stored one */
    pass p = {.next_k = AT(&in[K], shared, 0)};
    multiply_by_first_k(&p, from, size);
    for (int64_t t = 0; t < tokens; t++) {
        const int64_t left = tokens - 1 - t, soon = t + eke_min(left, 2);
        for (int64_t i = 0; i < size; i += CACHE_LINE / 4) {
            prefetch((const char *)(AT(&in[K], shared, soon) + i));
            prefetch((const char *)(AT(&in[Q], shared, soon) + i));
        }
        EACH(line, 2) prefetch((const char *)(AT(&in[V], head, soon) + row) + line * CACHE_LINE);
        p.k = p.next_k, p.q = AT(&in[Q], shared, t), p.next_k = AT(&in[K], shared, t + (left > 0));

        p.factor = decay * expf(*AT(&in[GATE], head, t));
        const bool scales = left < snapshots || !(p.factor > 1e-8f && p.factor < 1e8f);
        decay = scales ? 1 : p.factor;
        const float *v = AT(&in[V], head, t) + row;
        const vec weight = vec_all(*AT(&in[BETA], head, t) / decay);
        for (int i = 0; i < JOB_ROWS; i += LANES) {
            const vec miss =
                vec_fma(vec_load(p.by_next_k + i), vec_all(-p.factor), vec_load(v + i));
            vec_store(p.deltas + i, vec_mul(miss, weight));
        }

        float *to = (float *)tensor_at(states, sequence, eke_min(left, snapshots - 1), 0) +
                    (head * size + row) * size;
        scales ? update(&p, from, to, size, true) : update(&p, from, to, size, false);
        from = to;
        float *out = AT(&call->out[0], head, t) + row;
        for (int i = 0; i < JOB_ROWS; i += LANES)
            vec_store(out + i, vec_mul(vec_load(p.by_q + i), vec_all(decay * root)));
    }
#undef AT
}

static void run(const eke_call *call, const eke_team *team) {
    const eke_tensor *v = &call->in[V];
    const int64_t jobs = value_count(v) / v->extent[2] / JOB_ROWS;
    eke_for(team, jobs, value_count(v) * v->extent[0], run_job, (void *)call);
}

static const char *decline(const eke_call *call) {
    const eke_tensor *in = call->in, *v = &in[V], *states = &call->out[1];
    for (int i = Q; i <= STATE; i++)
        if (!has_float_rows(&in[i])) return "inputs that are not rows of f32";
    const int64_t size = v->extent[0], one_state = size * size * v->extent[1];
    if (size % JOB_ROWS) return "a head size that is not a multiple of 32";
    if (in[GATE].extent[0] != 1) return "a gate for each channel";
    for (int i = Q; i <= K; i++)
        if (in[i].extent[0] != size || in[i].extent[1] != in[K].extent[1] ||
            in[i].extent[3] != v->extent[3])
            return "queries and keys that do not match the values";
    if (!is_contiguous_floats(&in[STATE]) || value_count(&in[STATE]) != one_state * v->extent[3] ||
        !has_float_rows(states) || states->extent[0] != one_state)
        return "a state that is not one for each head and sequence";
    return has_parameters_from(call, 1) ? "an unknown parameter" : NULL;
}

DEFINE_OP(delta_net, decline, NULL, run);
