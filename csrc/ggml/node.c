/* From ggml's attention node to the kernel's problem. Whatever is not understood is declined. */
#include "host.h"

/* The last two are hints: the kernel always sums in f32 and finds the visible cells itself. */
enum { SCALE, ALIBI, SOFT_CAP, PRECISION, MOST_VISIBLE_CELLS, KNOWN_PARAMETERS };

static eke_fa_tensor view(const host_tensor *t, int row_axis, int head_axis) {
    int64_t type = 0;
    while (type < EKE_FA_OTHER && eke_host_types[type] != t->type) type++;
    if (t->stride[0] != host.type_size(t->type)) type = EKE_FA_OTHER; /* rows are not contiguous */
    return (eke_fa_tensor){t->data, type, (int64_t)t->stride[row_axis],
                           (int64_t)t->stride[head_axis],
                           t->extent[3] == 1 ? 0 : (int64_t)t->stride[3]};
}

/* Whether it is a contiguous [rows][columns] of a four-byte type. */
static bool is_table(const host_tensor *t, int type, int64_t columns, int64_t rows) {
    return t->type == type && t->extent[0] == columns && t->extent[1] == rows &&
           t->stride[0] == 4 && (rows == 1 || t->stride[1] == 4 * (size_t)columns);
}

/* Sinks and row lists are known only in an engine that lets admission build a node with them. */
static const char *unknown_feature(const host_tensor *node) {
    const int known = host.attention_with_rows ? HOST_ROW_LIST : HOST_SINKS;
    for (int i = HOST_SINKS; i < HOST_INPUTS; i++)
        if (node->input[i] && (i > known || (i == HOST_SINKS && !host.add_sinks)))
            return "an unknown input";
    for (int i = KNOWN_PARAMETERS; i < HOST_PARAMETERS; i++)
        if (node->parameter[i].bits) return "an unknown parameter";
    return NULL;
}

const char *eke_read_node(const host_tensor *node, eke_fa_problem *p) {
    const char *feature = unknown_feature(node);
    if (feature) return feature;
    const host_tensor *q = node->input[HOST_Q], *k = node->input[HOST_K], *v = node->input[HOST_V];
    const host_tensor *mask = node->input[HOST_MASK], *sinks = node->input[HOST_SINKS];
    const host_tensor *rows = node->input[HOST_ROW_LIST];
    *p = (eke_fa_problem){
        .n_seq = q->extent[3],
        .n_head = q->extent[2],
        .n_head_kv = k->extent[2],
        .n_token = q->extent[1],
        .n_cell = rows ? rows->extent[0] : k->extent[1],
        .dk = k->extent[0],
        .dv = v->extent[0],
        .q = view(q, 1, 2),
        .k = view(k, 1, 2),
        .v = view(v, 1, 2),
        .mask = mask ? view(mask, 1, 2) : (eke_fa_tensor){.type = EKE_FA_F16},
        .out = view(node, 2, 1),
        .scale = node->parameter[SCALE].real,
        .soft_cap = node->parameter[SOFT_CAP].real,
        .max_bias = node->parameter[ALIBI].real,
        .sinks = sinks ? sinks->data : NULL,
        .row_list = rows ? rows->data : NULL,
        .n_row = k->extent[1],
        .integers = true,
    };
    const int64_t caches = rows ? 1 : p->n_seq;
    if (q->extent[0] != p->dk || v->extent[1] != p->n_row || v->extent[2] != p->n_head_kv ||
        k->extent[3] != caches || v->extent[3] != caches)
        return "K and V shapes that do not match Q";
    if (mask && (mask->extent[0] != p->n_cell || mask->extent[1] < p->n_token ||
                 mask->extent[2] != 1 || (mask->extent[3] != 1 && mask->extent[3] != p->n_seq)))
        return "a mask that is not one row for each token";
    if (sinks && !is_table(sinks, HOST_F32, p->n_head, 1))
        return "sinks that are not one for each head";
    if (rows && !is_table(rows, HOST_I32, p->n_cell, p->n_seq))
        return "row lists that are not one for each sequence";
    return eke_fa_decline_reason(p);
}
