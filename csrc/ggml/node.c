/* From ggml's attention node to the kernel's problem. Whatever is not understood is declined. */
#include "host.h"

enum { Q, K, V, MASK, SINKS, ROW_LIST };
/* The last two are hints: the kernel always sums in f32 and finds the visible cells itself. */
enum { SCALE, ALIBI, SOFT_CAP, PRECISION, MOST_VISIBLE_CELLS, KNOWN_PARAMETERS };

static eke_fa_tensor view(const host_tensor *t, int row_axis, int head_axis) {
    int64_t type = EKE_FA_OTHER; /* also for rows that are not contiguous */
    if (t->type == HOST_F32 && t->stride[0] == 4) type = EKE_FA_F32;
    if (t->type == HOST_F16 && t->stride[0] == 2) type = EKE_FA_F16;
    if (t->type == HOST_Q8_0 && t->stride[0] == 34) type = EKE_FA_Q8_0;
    return (eke_fa_tensor){t->data, type, (int64_t)t->stride[row_axis],
                           (int64_t)t->stride[head_axis],
                           t->extent[3] == 1 ? 0 : (int64_t)t->stride[3]};
}

static const char *unhandled_feature(const host_tensor *node) {
    if (node->parameter[ALIBI].real != 0) return "ALiBi";
    if (node->parameter[SOFT_CAP].real != 0) return "a soft cap on the scores";
    if (node->input[SINKS]) return "attention sinks";
    if (node->input[ROW_LIST]) return "the row list of a unified cache";
    for (int i = ROW_LIST + 1; i < HOST_INPUTS; i++)
        if (node->input[i]) return "an unknown input";
    for (int i = KNOWN_PARAMETERS; i < HOST_PARAMETERS; i++)
        if (node->parameter[i].bits) return "an unknown parameter";
    return NULL;
}

const char *eke_read_node(const host_tensor *node, eke_fa_problem *p) {
    const char *feature = unhandled_feature(node);
    if (feature) return feature;
    const host_tensor *q = node->input[Q], *k = node->input[K], *v = node->input[V];
    const host_tensor *mask = node->input[MASK];
    *p = (eke_fa_problem){
        .n_seq = q->extent[3],
        .n_head = q->extent[2],
        .n_head_kv = k->extent[2],
        .n_token = q->extent[1],
        .n_cell = k->extent[1],
        .dk = k->extent[0],
        .dv = v->extent[0],
        .q = view(q, 1, 2),
        .k = view(k, 1, 2),
        .v = view(v, 1, 2),
        .mask = mask ? view(mask, 1, 2) : (eke_fa_tensor){.type = EKE_FA_F16},
        .out = view(node, 2, 1),
        .scale = node->parameter[SCALE].real,
    };
    if (q->extent[0] != p->dk || v->extent[1] != p->n_cell || v->extent[2] != p->n_head_kv ||
        k->extent[3] != p->n_seq || v->extent[3] != p->n_seq)
        return "K and V shapes that do not match Q";
    if (mask && (mask->extent[0] != p->n_cell || mask->extent[1] < p->n_token ||
                 mask->extent[2] != 1 || (mask->extent[3] != 1 && mask->extent[3] != p->n_seq)))
        return "a mask that is not one row for each token";
    return eke_fa_decline_reason(p);
}
