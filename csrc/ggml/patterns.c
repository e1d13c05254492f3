/* From llama.cpp's nodes to calls of the ops. A node's inputs and parameters are a call's as they
 * stand, so most ops need nothing here. The rest adapt the call, or take further nodes into it. A
 * node is left unwritten only if nothing else reads it. */
#include <string.h>

#include "../matmul/matmul.h"
#include "context.h"

typedef struct {
    const host_graph *graph;
    host_tensor *const *nodes;
    int count;
} window;

static eke_tensor as_tensor(const host_tensor *t) {
    eke_tensor same = {.data = t->data, .type = t->type};
    for (int i = 0; i < 4; i++)
        same.extent[i] = t->extent[i], same.stride[i] = (int64_t)t->stride[i];
    return same;
}

eke_call eke_node_as_call(const host_tensor *node) {
    eke_call call = {.out = {as_tensor(node)}};
    for (int i = 0; i < EKE_INPUTS; i++)
        if (node->input[i]) call.in[i] = as_tensor(node->input[i]);
    memcpy(call.parameter, node->parameter, sizeof call.parameter);
    return call;
}

static bool is_computed(const host_tensor *node) {
    return (node->flags & host.computed) == host.computed;
}

static const host_tensor *node_of_kind(const window *w, int index, const char *kind) {
    if (index >= w->count || !is_computed(w->nodes[index]) || w->nodes[index]->type != EKE_F32)
        return NULL;
    return strcmp(host.op_desc(w->nodes[index]), kind) ? NULL : w->nodes[index];
}

static bool has_readers(const window *w, const host_tensor *t, int64_t count) {
    return eke_use_count(w->graph, t) == count;
}

/* Adapting. These are always done. */

/* The copy is asked for here, and copies.c fills in its data. */
static void ask_for_copy(const host_tensor *weights, eke_tensor *copy) {
    const bool lasting = weights->buffer && !weights->view_of && !weights->input[0] &&
                         host.backend_buffer_get_usage(weights->buffer) == HOST_HOLDS_WEIGHTS;
    const eke_tensor codebook = eke_codebook(weights->type);
    if (lasting && !present(&codebook)) *copy = as_tensor(weights);
}

/* Where most matrices meet a single row, an engine's own vector code looks a codebook up faster, by
 * up to a third. The op declines a call that lacks its codebook. */
static void adapt_experts(const host_tensor *node, eke_call *call) {
    const int64_t rows = row_count(&call->out[0]),
                  slots = eke_max(1, call->in[PRODUCT_IDS].extent[0]);
    const bool single = rows == slots || 2 * rows < call->in[PRODUCT_WEIGHTS].extent[2];
    if (!single || !host.vectorised)
        call->in[PRODUCT_CODEBOOK] = eke_codebook(node->input[0]->type);
}

static void adapt_matmul(const host_tensor *node, eke_call *call) {
    adapt_experts(node, call);
    ask_for_copy(node->input[0], &call->in[PRODUCT_COPY]);
}

/* The node holds the outputs and then the states. Builds that have no parameter for the number of
 * snapshots give a state for each instead, and the op declines more than one. */
static void adapt_delta_net(const host_tensor *node, eke_call *call) {
    const int64_t *shape = call->in[2].extent;
    const int64_t size = shape[0], heads = shape[1], tokens = shape[2], sequences = shape[3];
    const int64_t row = 4 * size, token = row * heads, state = token * size;
    const int64_t snapshots = eke_min(eke_max(node->parameter[0].bits, 1), tokens);
    call->out[0] = (eke_tensor){
        node->data, EKE_F32, {size, heads, tokens, sequences}, {4, row, token, token * tokens}};
    call->out[1] = (eke_tensor){call->out[0].data + token * tokens * sequences,
                                EKE_F32,
                                {state / 4, sequences, snapshots, 1},
                                {4, state, state * sequences, 0}};
}

/* Fusing. Each returns the number of nodes that the call then stands for, or 0. */

static int fuse_swiglu(const window *w, eke_call *call) {
    const host_tensor *glu = node_of_kind(w, 2, "SWIGLU"), *gate = w->nodes[0];
    if (!glu) return 0;
    const host_tensor *up = w->nodes[1];
    if (glu->input[0] != gate || glu->input[1] != up || glu->parameter[1].bits ||
        up->op != gate->op ||
        memcmp(up->input + 1, gate->input + 1, sizeof up->input - sizeof *up->input) ||
        memcmp(up->parameter, gate->parameter, sizeof up->parameter) ||
        !host.backend_buffer_is_host(up->input[0]->buffer) || !has_readers(w, gate, 1) ||
        !has_readers(w, up, 1))
        return 0;
    call->in[PRODUCT_UP] = as_tensor(up->input[0]);
    if (!gate->input[PRODUCT_IDS]) ask_for_copy(up->input[0], &call->in[PRODUCT_UP_COPY]);
    call->out[0] = as_tensor(glu);
    return 3;
}

static bool is_slot(const window *w, const host_tensor *view, const host_tensor *all, int slot) {
    return view->view_of == all && view->view_offset == (size_t)slot * all->stride[1] &&
           view->extent[0] == all->extent[0] && view->extent[1] == all->extent[2] &&
           view->stride[1] == all->stride[2] && has_readers(w, view, 1);
}

/* After the product with the weights, llama.cpp adds each slot in turn. */
static int fuse_additions(const window *w, eke_call *call) {
    const host_tensor *all = w->nodes[0], *sum = NULL;
    const int64_t slots = all->extent[1];
    for (int slot = 1; slot < slots; slot++) {
        const host_tensor *next = node_of_kind(w, slot, "ADD");
        if (!next || !is_slot(w, next->input[1], all, slot)) return 0;
        if (sum ? next->input[0] != sum || !has_readers(w, sum, 1)
                : !is_slot(w, next->input[0], all, 0))
            return 0;
        sum = next;
    }
    if (!sum || !has_readers(w, all, slots)) return 0;
    call->out[0] = as_tensor(sum);
    return (int)slots;
}

/* The new states go straight to the cache. The node's other reader is the view of its outputs. */
static int fuse_state_copy(const window *w, eke_call *call) {
    const host_tensor *copy = node_of_kind(w, 1, "CPY");
    if (!copy) return 0;
    const eke_tensor from = as_tensor(copy->input[0]), to = as_tensor(copy);
    if (from.data != call->out[1].data || !is_contiguous_floats(&from) ||
        memcmp(to.extent, call->out[1].extent, sizeof to.extent) ||
        !has_readers(w, w->nodes[0], 2) || !has_readers(w, copy->input[0], 1))
        return 0;
    call->out[1] = to;
    return 2;
}

static const host_tensor *only_reader(const window *w, const char *kind) {
    const host_tensor *next = node_of_kind(w, 1, kind);
    return next && next->input[0] == w->nodes[0] && has_readers(w, w->nodes[0], 1) ? next : NULL;
}

static int fuse_silu(const window *w, eke_call *call) {
    const host_tensor *silu = only_reader(w, "SILU");
    if (!silu) return 0;
    call->out[0] = as_tensor(silu), call->parameter[0].bits = 1;
    return 2;
}

static int fuse_weights(const window *w, eke_call *call) {
    const host_tensor *product = only_reader(w, "MUL");
    if (!product) return 0;
    call->in[1] = as_tensor(product->input[1]), call->out[0] = as_tensor(product);
    return 2;
}

static const struct {
    void (*adapt)(const host_tensor *, eke_call *);
    int (*fuse)(const window *, eke_call *);
} patterns[OP_COUNT] = {
    [OP_matmul] = {adapt_matmul, fuse_swiglu}, [OP_experts] = {adapt_experts, fuse_swiglu},
    [OP_expert_sum] = {NULL, fuse_additions},  [OP_delta_net] = {adapt_delta_net, fuse_state_copy},
    [OP_convolution] = {NULL, fuse_silu},      [OP_rms_norm] = {NULL, fuse_weights},
};

/* Kinds are known by name, since their numbers move. Threads that race here store the same value.
 */
int eke_ops_for(const host_tensor *node) {
    enum { KINDS = 256, KNOWN = 1 << 30 };
    static const char *const views[] = {"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"};
    static volatile int by_kind[KINDS];
    if (node->op < 0 || node->op >= KINDS) return 0;
    if (!by_kind[node->op]) {
        const char *kind = host.op_name(node->op);
        int found = KNOWN;
        for (int op = 0; op < OP_COUNT; op++)
            found |= (switches.on[op] && !strcmp(kind, eke_ops[op].node)) << op;
        for (size_t i = 0; i < sizeof views / sizeof *views; i++)
            found |= strcmp(kind, views[i]) ? 0 : IS_VIEW;
        by_kind[node->op] = found;
    }
    return by_kind[node->op] & ~KNOWN;
}

/* Sinks and row lists are known only in an engine that lets admission build a node with them. */
static const char *decline_inputs(int op, const host_tensor *node) {
    enum { SINKS = 4 };
    int known = eke_ops[op].inputs;
    if (op == OP_attention) known = SINKS + (host.add_sinks ? 1 + !!host.attention_with_rows : 0);
    for (int i = 0; i < HOST_INPUTS; i++) {
        const host_tensor *input = node->input[i];
        if (input && i >= known) return "an unknown input";
        if (input && input->buffer && !host.backend_buffer_is_host(input->buffer))
            return "repacked weights";
        if (input &&
            !(input->extent[0] && input->extent[1] && input->extent[2] && input->extent[3]))
            return "an empty dimension";
    }
    return NULL;
}

/* Returns NULL, or why the op does not take the nodes. */
static const char *try_op(int op, const window *w, const bool fusing, eke_match *found) {
    found->call = eke_node_as_call(found->first);
    if (patterns[op].adapt) patterns[op].adapt(found->first, &found->call);
    const int nodes = fusing ? patterns[op].fuse(w, &found->call) : 1;
    const char *reason = nodes ? eke_decline_reason(op, switches.isa, &found->call) : "other nodes";
    if (!reason) found->op = op, found->nodes = nodes;
    return reason;
}

void eke_match_nodes(const host_graph *graph, host_tensor *const *nodes, int count,
                     eke_match *found) {
    const window w = {graph, nodes, count};
    found->op = -1, found->nodes = 1, found->first = nodes[0], found->declined = NULL;
    found->in_place = false;
    const int candidates = is_computed(nodes[0]) ? eke_ops_for(nodes[0]) : 0;
    for (int op = 0; op < OP_COUNT && found->op < 0; op++) {
        if (!(candidates >> op & 1)) continue;
        const char *reason = decline_inputs(op, nodes[0]);
        if (!reason && (!patterns[op].fuse || try_op(op, &w, true, found)))
            reason = try_op(op, &w, false, found);
        if (op == OP_attention) found->declined = reason;
    }
    /* The engine fuses these two itself, unless a profile comes between them. */
    if (found->op < 0 && switches.profile && node_of_kind(&w, 0, "RMS_NORM") &&
        only_reader(&w, "MUL"))
        found->nodes = 2;
}
