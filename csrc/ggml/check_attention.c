/* Admission's comparison of every path of attention, inside the engine's own process. The engine
 * quantises the caches, builds each node and computes it; then the kernel reads the same node and
 * does the same.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../attention/kernel.h"
#include "context.h"

enum {
    HEADS = 6,
    KV_HEADS = 2,
    CELLS = 135,
    PADDED_TOKENS = 64,
    THREADS = 2,
    ARENA_BYTES = 4 << 20
};

typedef struct {
    const char *name;
    int64_t dk, dv, sequences;
    int window;
    float soft_cap, max_bias;
    bool unmasked, sinks, row_list;
} feature;

static const feature plain = {"a causal mask", 64, 32, .sequences = 1};
static const feature features[] = {
    {"no mask", 64, 64, 1, .unmasked = true},
    {"a window", 128, 128, 1, .window = 40},
    {"a soft cap", 64, 64, 1, .soft_cap = 1.5f},
    {"ALiBi", 64, 64, 1, .max_bias = 8},
    {"sinks", 64, 64, 1, .sinks = true},
    {"two sequences", 64, 64, .sequences = 2},
    {"row lists", 64, 64, 2, .row_list = true},
    {"heads of 80", 80, 80, .sequences = 1},
    {"heads of 576 and 512", 576, 512, .sequences = 1},
};

typedef struct {
    int isa, cases;
    void *cpu, *memory, *arena;
    uint32_t seed;
    double worst;
    char *outcome;
    size_t room;
} checker;

/* An integer from -127 to 127. */
static int draw(checker *c) {
    c->seed = c->seed * 1664525 + 1013904223;
    return (int)((c->seed >> 16) % 255) - 127;
}

/* The values are multiples of 1/64 with 127/64 in each block, so the engine, which rounds Q to a
 * type that suits K, changes nothing by that. */
static host_tensor *random_tensor(checker *c, int type, int64_t size, int64_t rows, int64_t heads,
                                  int64_t sequences) {
    host_tensor *t = host.new_tensor_4d(c->arena, type, size, rows, heads, sequences);
    float values[MAX_HEAD_SIZE];
    for (int64_t row = 0; row < rows * heads * sequences; row++) {
        for (int64_t d = 0; d < size; d++) values[d] = (float)(d % BLOCK ? draw(c) : 127) / 64;
        host.quantize_chunk(type, values, (char *)t->data + (size_t)row * t->stride[1], 0, 1, size,
                            NULL);
    }
    return t;
}

static host_tensor *make_mask(checker *c, const feature *f, int tokens) {
    host_tensor *mask =
        host.new_tensor_4d(c->arena, EKE_F16, CELLS, PADDED_TOKENS, 1, f->sequences);
    for (int row = 0; row < PADDED_TOKENS * f->sequences; row++) {
        float values[CELLS];
        const int own = CELLS - tokens + row % PADDED_TOKENS - 9 * (row / PADDED_TOKENS);
        for (int cell = 0; cell < CELLS; cell++) {
            const bool hidden = cell > own || (f->window && own - cell >= f->window);
            values[cell] = hidden ? -INFINITY : f->max_bias > 0 ? (float)(cell - own) : 0;
        }
        host.quantize_chunk(EKE_F16, values, (uint16_t *)mask->data + row * CELLS, 0, 1, CELLS,
                            NULL);
    }
    return mask;
}

static host_tensor *make_node(checker *c, const feature *f, int k_type, int v_type, int tokens) {
    const int64_t caches = f->row_list ? 1 : f->sequences, rows = f->row_list ? 2 * CELLS : CELLS;
    host_tensor *q = random_tensor(c, EKE_F32, f->dk, tokens, HEADS, f->sequences);
    host_tensor *k = random_tensor(c, eke_fa_layouts[k_type].number, f->dk, rows, KV_HEADS, caches);
    host_tensor *v = random_tensor(c, eke_fa_layouts[v_type].number, f->dv, rows, KV_HEADS, caches);
    host_tensor *mask = f->unmasked ? NULL : make_mask(c, f, tokens);
    const float scale = 1 / sqrtf((float)f->dk);
    if (f->row_list) {
        host_tensor *list = host.new_tensor_4d(c->arena, EKE_I32, CELLS, f->sequences, 1, 1);
        for (int i = 0; i < CELLS * f->sequences; i++) ((int32_t *)list->data)[i] = draw(c) + 120;
        return host.attention_with_rows(c->arena, q, k, v, mask, list, scale, 0, 0);
    }
    host_tensor *node =
        host.flash_attn_ext(c->arena, q, k, v, mask, scale, f->max_bias, f->soft_cap);
    if (f->sinks) {
        host_tensor *sinks = host.new_tensor_4d(c->arena, EKE_F32, HEADS, 1, 1, 1);
        for (int head = 0; head < HEADS; head++) ((float *)sinks->data)[head] = (float)(3 + head);
        host.add_sinks(node, sinks);
    }
    return node;
}

/* The largest distance between a row of each, relative to the engine's; NaN if either has one. */
static double largest_error(const eke_fa_problem *p, const float *ours, const float *theirs) {
    double largest = 0;
    for (int64_t row = 0; row < p->n_seq * p->n_token * p->n_head; row++) {
        double distance = 0, length = 0;
        for (int64_t i = row * p->dv; i < (row + 1) * p->dv; i++) {
            distance += (double)(ours[i] - theirs[i]) * (ours[i] - theirs[i]);
            length += (double)theirs[i] * theirs[i];
        }
        const double error = sqrt(distance / length);
        if (error > largest || isnan(error)) largest = error;
    }
    return largest;
}

/* NaN if either side could not run. */
static double compare(checker *c, host_tensor *node, int split) {
    eke_fa_problem p;
    const eke_call call = eke_node_as_call(node);
    host_graph *graph = host.new_graph_custom(c->arena, 16, false);
    host.build_forward_expand(graph, node);
    if (eke_fa_read_call(&call, &p) || host.backend_graph_compute(c->cpu, graph) != HOST_OK)
        return NAN;
    p.out.data = host.new_tensor_4d(c->arena, EKE_F32, p.dv, p.n_head, p.n_token, p.n_seq)->data;
    p.split = split;
    void *workspace = malloc(eke_fa_workspace_bytes(&p, THREADS));
    if (!workspace) return NAN;
    eke_fa_run(&p, &(eke_fa_options){{c->isa, THREADS, .scratch = workspace}, NULL});
    free(workspace);
    return largest_error(&p, p.out.data, node->data);
}

/* Decode, a batch and prefill; the last with the head split on and off in turn. */
static bool check_regimes(checker *c, const feature *f, int k_type, int v_type) {
    static const int token_counts[] = {1, 3, MAX_BATCH_TOKENS + 1};
    for (int i = 0; i < 3; i++, c->cases++) {
        c->arena = host.init((host_arena){ARENA_BYTES, c->memory, false});
        const int split = c->cases % 2 ? EKE_FA_BEST_SPLIT : EKE_FA_NO_HEAD_SPLIT;
        const double error = compare(c, make_node(c, f, k_type, v_type, token_counts[i]), split);
        host.free(c->arena);
        if (!(error <= eke_ops[OP_attention].limit)) {
            snprintf(c->outcome, c->room,
                     "differs from stock's by %.3f with %s K, %s V, %s and %d new", error,
                     eke_fa_layouts[k_type].name, eke_fa_layouts[v_type].name, f->name,
                     token_counts[i]);
            return false;
        }
        c->worst = fmax(c->worst, error);
    }
    return true;
}

static bool check_all(checker *c) {
    for (int k_type = 0; k_type < EKE_FA_OTHER; k_type++)
        for (int v_type = 0; v_type < EKE_FA_OTHER; v_type++)
            if (!check_regimes(c, &plain, k_type, v_type)) return false;
    for (const feature *f = features; f < features + sizeof features / sizeof *f; f++) {
        if ((f->sinks && !host.add_sinks) || (f->row_list && !host.attention_with_rows)) continue;
        if (!check_regimes(c, f, EKE_FA_F16, EKE_FA_F16)) return false;
        if (f->dk % BLOCK == 0 && !check_regimes(c, f, EKE_FA_Q8_0, EKE_FA_Q8_0)) return false;
    }
    snprintf(c->outcome, c->room, "%d cases within %.4f", c->cases, c->worst);
    return true;
}

bool eke_check_attention(int isa, char *outcome, size_t room) {
    checker c = {.isa = isa, .outcome = outcome, .room = room};
    snprintf(outcome, room, "could not be compared, for lack of memory");
    c.cpu = host.backend_dev_init(host.cpu_device, NULL);
    c.memory = malloc(ARENA_BYTES);
    if (c.cpu) host.set_cpu_threads(c.cpu, 1);
    const bool agree = c.cpu && c.memory && check_all(&c);
    if (c.cpu) host.backend_free(c.cpu);
    free(c.memory);
    return agree;
}
