#include "host.h"

#include <string.h>

#include "../core/cache_types.h"

eke_host host;

#ifdef _WIN32
#include <windows.h>
static host_slot find_function(const char *name) {
    static const char *const modules[] = {"ggml-base.dll", "ggml.dll", "libggml-base.dll",
                                          "libggml.dll"};
    for (size_t i = 0; i < sizeof modules / sizeof *modules; i++) {
        const HMODULE module = GetModuleHandleA(modules[i]);
        const FARPROC found = module ? GetProcAddress(module, name) : NULL;
        if (found) return (host_slot)found;
    }
    return NULL;
}
#else
#include <dlfcn.h>
static host_slot find_function(const char *name) {
    void *program = dlopen(NULL, RTLD_LAZY);
    return program ? (host_slot)dlsym(program, name) : NULL;
}
#endif

static bool find_functions(void) {
#define X(result, name, parameters) \
    if (!(host.name = (result(*) parameters)find_function("ggml_" #name))) return false;
    HOST_FUNCTIONS(X)
#undef X
    const host_slot sinks = find_function("ggml_flash_attn_ext_add_sinks");
    const host_slot rows = find_function("ggml_flash_attn_ext_rows");
    memcpy(&host.add_sinks, &sinks, sizeof sinks);
    memcpy(&host.attention_with_rows, &rows, sizeof rows);
    return true;
}

static bool inspect_types(void) {
    for (int type = 0; type < EKE_FA_OTHER; type++) {
        const eke_fa_layout *layout = &eke_fa_layouts[type];
        if (strcmp(host.type_name(layout->number), layout->name) ||
            (int64_t)host.type_size(layout->number) != unit_bytes(type))
            return false;
    }
    return true;
}

/* ggml's objects hold a table of functions and then a pointer to their owner, so the place of that
 * pointer gives the table's length. */
static int slots_before(void *const *table, const void *owner, int most) {
    for (int i = 0; i <= most; i++)
        if (table[i] == owner) return i;
    return -1;
}

static bool inspect_backend_table(void) {
    void **backend = host.backend_dev_init(host.cpu_device, NULL);
    if (!backend) return false;
    void *const *table = backend + 1;
    host.backend_slots = slots_before(table, host.cpu_device, HOST_MAX_BACKEND_SLOTS);
    /* In both known tables, compute is followed by three optional slots that the CPU leaves empty.
     */
    const int at = host.compute_slot = host.backend_slots - 4;
    const bool known = (host.backend_slots == 14 || host.backend_slots == 16) && table[at] &&
                       !table[at + 1] && !table[at + 2] && !table[at + 3];
    host.backend_free(backend);
    return known;
}

int eke_use_count(const host_graph *graph, const host_tensor *t) {
    if (!graph->uses || !graph->slots || t->flags & HOST_IS_OUTPUT) return -1;
    size_t slot = ((uintptr_t)t >> 4) % graph->slots;
    for (size_t tried = 0; tried < graph->slots; tried++, slot = (slot + 1) % graph->slots) {
        if (!(graph->taken[slot / 32] >> slot % 32 & 1)) break;
        if (graph->keys[slot] == t) return graph->uses[slot];
    }
    return -1;
}

/* The pointers must lead into the graph's own memory before any is followed. */
static bool inspect_graph(void *arena, host_tensor *node) {
    enum { ROOM = 8, MOST_BYTES = 4096 };
    host_graph *graph = host.new_graph_custom(arena, ROOM, false);
    host.build_forward_expand(graph, node);
    host.computed = node->flags;
    const void *const arrays[] = {graph->nodes, graph->uses, graph->taken, graph->keys};
    for (int i = 0; i < 4; i++)
        if ((uintptr_t)arrays[i] - (uintptr_t)graph > MOST_BYTES) return false;
    return graph->room == ROOM && graph->count == 1 && graph->nodes[0] == node &&
           graph->slots < 8 * ROOM && eke_use_count(graph, node) == 0 &&
           eke_use_count(graph, node->input[0]) == 1;
}

/* Has the engine build an attention node, and reads back everything that went into it. */
static bool inspect_node(void) {
    enum { TENSOR_AND_HEADER_BYTES = 336 + 32, Q8_0 = 8 };
    if (host.tensor_overhead() != TENSOR_AND_HEADER_BYTES) return false;
    void *arena = host.init((host_arena){1 << 16, NULL, false});
    if (!arena) return false;
    host_tensor *q = host.new_tensor_4d(arena, EKE_F32, 32, 3, 2, 1);
    host_tensor *k = host.new_tensor_4d(arena, Q8_0, 32, 5, 1, 1);
    host_tensor *v = host.new_tensor_4d(arena, EKE_F16, 64, 5, 1, 1);
    host_tensor *mask = host.new_tensor_4d(arena, EKE_F16, 5, 64, 1, 1);
    host_tensor *node = host.flash_attn_ext(arena, q, k, v, mask, 0.25f, 2, 3);
    const bool known = node->input[0] == q && node->input[1] == k && node->input[2] == v &&
                       node->input[3] == mask && node->data == host.get_data(node) &&
                       node->op != q->op && node->extent[0] == 64 && node->extent[1] == 2 &&
                       node->extent[2] == 3 && node->parameter[0].real == 0.25f &&
                       node->parameter[1].real == 2 && node->parameter[2].real == 3 &&
                       k->type == Q8_0 && k->stride[1] == 34 && v->stride[1] == 128 &&
                       inspect_graph(arena, node);
    host.free(arena);
    return known;
}

static bool is_vectorised(void *registry) {
    typedef const struct {
        const char *name, *value;
    } feature;
    feature *(*list)(void *) =
        host.backend_reg_get_proc_address(registry, "ggml_backend_get_features");
    for (feature *f = list ? list(registry) : NULL; f && f->name; f++)
        if (!strcmp(f->name, "AVX") || !strcmp(f->name, "NEON")) return true;
    return false;
}

const char *eke_host_inspect(void) {
    if (!find_functions())
        return "it does not export ggml's functions (build it with -DBUILD_SHARED_LIBS=ON)";
    host.cpu_device = host.backend_dev_by_type(HOST_CPU_DEVICE);
    if (!host.cpu_device) return "it has no CPU backend";
    void *registry = host.backend_dev_backend_reg(host.cpu_device);
    memcpy(&host.api_version, registry, sizeof host.api_version);
    if (host.api_version != 2 && host.api_version != 3) return "its backend API version is unknown";
    if (slots_before(host.cpu_device, registry, HOST_DEVICE_SLOTS) != HOST_DEVICE_SLOTS)
        return "its device table has an unknown layout";
    if (!inspect_backend_table()) return "its backend table has an unknown layout";
    if (!inspect_types()) return "its cache types are numbered or sized in an unknown way";
    if (!inspect_node()) return "its tensors or graphs have an unknown layout";
    host.vectorised = is_vectorised(registry);
    host.set_cpu_threads = (void (*)(void *, int))host.backend_reg_get_proc_address(
        registry, "ggml_backend_set_n_threads");
    return host.set_cpu_threads ? NULL : "its CPU backend does not take a thread count";
}
