/* llama.cpp copies a recurrent layer's state out of its cache, on one thread, before the delta net
 * reads it. In decode that takes as long as the delta net itself, so where nothing else needs the
 * copy, the op reads the cache. */
#include <string.h>

#include "context.h"

enum { STATE = 5 }; /* among the delta net's inputs */

static const host_tensor *owner(const host_tensor *t) { return t->view_of ? t->view_of : t; }

static bool is_empty(const host_tensor *t) {
    return !(t->extent[0] && t->extent[1] && t->extent[2] && t->extent[3]);
}

/* Whether the gathered rows are still in the cache at `last`, and only its state's views read them.
 * llama.cpp also gives them to a copy of any further sequences' rows, which is usually empty. */
static bool is_read_once(const host_graph *graph, host_tensor *const *nodes, int last,
                         const host_tensor *gather) {
    int readers = 1, i = last - 1;
    for (; i >= 0 && nodes[i] != gather; i--) {
        const host_tensor *input = nodes[i]->input[0];
        if (!is_empty(nodes[i]) && owner(nodes[i]) == owner(gather->input[0])) return false;
        readers +=
            input && input->input[0] == gather && input->view_of == gather && is_empty(input);
    }
    for (const host_tensor *t = nodes[last]->input[STATE]; t && t != gather; t = t->input[0])
        if (eke_use_count(graph, t) != 1) return false;
    return i >= 0 && eke_use_count(graph, gather) == readers;
}

const host_tensor *eke_read_state_in_place(const host_graph *graph, host_tensor *const *nodes,
                                           int index, eke_call *call) {
    const host_tensor *gather = owner(nodes[index]->input[STATE]);
    if (strcmp(host.op_name(gather->op), "GET_ROWS") || gather->data != call->in[STATE].data)
        return NULL;
    const host_tensor *cache = gather->input[0], *ids = gather->input[1];
    const eke_tensor *after = &call->out[1];
    const int64_t sequences = after->extent[1], row_bytes = 4 * after->extent[0];
    /* Only an input of the graph has its values yet. */
    if (owner(ids)->input[0] || ids->extent[0] != sequences || cache->type != EKE_F32 ||
        cache->extent[0] != after->extent[0] || (int64_t)cache->stride[1] != row_bytes ||
        !is_read_once(graph, nodes, index, gather))
        return NULL;
    const int32_t *rows = ids->data;
    for (int64_t i = 0; i < sequences; i++)
        if (rows[i] != rows[0] + i || rows[i] < 0 || rows[i] >= cache->extent[1]) return NULL;
    /* One sequence must not write where another has yet to read. */
    char *before = (char *)cache->data + rows[0] * row_bytes;
    if (sequences > 1 && (before != after->data || after->extent[2] > 1)) return NULL;
    call->in[STATE].data = before;
    return gather;
}
