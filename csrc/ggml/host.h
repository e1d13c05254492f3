/* The ggml that has loaded this library, as far as eke needs to know it. Nothing is linked and no
 * ggml header is used: functions are looked up at run time, and layouts are checked against live
 * objects before anything depends on them, since they move even within one API version. */
#ifndef EKE_HOST_H
#define EKE_HOST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "../core/ops.h"

enum { HOST_CPU_DEVICE = 0, HOST_ACCELERATOR = 3 };
enum { HOST_OK = 0, HOST_OUT_OF_MEMORY = -2 };
enum { HOST_IS_OUTPUT = 2 /* a tensor's flag */, HOST_HOLDS_WEIGHTS = 1 /* a buffer's use */ };
enum { HOST_INPUTS = 10, HOST_MAX_BACKEND_SLOTS = 16 };
enum { HOST_OPEN_SLOT = 5, HOST_SUPPORTS_SLOT = 9, HOST_DEVICE_SLOTS = 15 }; /* a device's table */

/* The leading fields of a graph node. */
typedef struct host_tensor {
    int32_t type;
    void *buffer;
    int64_t extent[4];
    size_t stride[4];
    int32_t op;
    eke_parameter parameter[EKE_PARAMETERS];
    int32_t flags;
    struct host_tensor *input[HOST_INPUTS];
    struct host_tensor *view_of;
    size_t view_offset;
    void *data;
} host_tensor;

/* The leading fields of a graph. `keys` is a hash table of its tensors, and `uses` has the number
 * of nodes that read each. Both cover the whole graph, even if `nodes` is only one device's part.
 */
typedef struct {
    int room, count, leaf_count;
    host_tensor **nodes, **gradients, **accumulators, **leaves;
    int32_t *uses;
    size_t slots;
    uint32_t *taken;
    host_tensor **keys;
} host_graph;

typedef struct {
    const char *name;
    int64_t block, interleaved_block;
    size_t block_bytes;
    bool quantised;
    void (*to_float)(const void *, float *, int64_t);
} host_type;

typedef struct {
    size_t bytes;
    void *memory;
    bool without_data;
} host_arena;

/* An entry in one of ggml's tables of functions. */
typedef void (*host_slot)(void);
typedef void (*host_task)(host_tensor *, const host_tensor *, int thread, int threads, void *arg);

/* result, name without "ggml_", parameters */
#define HOST_FUNCTIONS(X)                                                                        \
    X(void *, init, (host_arena))                                                                \
    X(void, free, (void *))                                                                      \
    X(host_tensor *, new_tensor_4d, (void *, int, int64_t, int64_t, int64_t, int64_t))           \
    X(host_tensor *, flash_attn_ext,                                                             \
      (void *, host_tensor *, host_tensor *, host_tensor *, host_tensor *, float, float, float)) \
    X(host_tensor *, map_custom1, (void *, host_tensor *, host_task, int, void *))               \
    X(size_t, tensor_overhead, (void))                                                           \
    X(void *, get_data, (const host_tensor *))                                                   \
    X(const char *, type_name, (int))                                                            \
    X(size_t, type_size, (int))                                                                  \
    X(size_t, quantize_chunk,                                                                    \
      (int, const float *, void *, int64_t, int64_t, int64_t, const float *))                    \
    X(const host_type *, get_type_traits, (int))                                                 \
    X(const char *, op_name, (int))                                                              \
    X(const char *, op_desc, (const host_tensor *))                                              \
    X(host_graph *, new_graph_custom, (void *, size_t, bool))                                    \
    X(void, build_forward_expand, (host_graph *, host_tensor *))                                 \
    X(size_t, backend_dev_count, (void))                                                         \
    X(void *, backend_dev_get, (size_t))                                                         \
    X(const char *, backend_dev_name, (void *))                                                  \
    X(void *, backend_dev_by_type, (int))                                                        \
    X(void *, backend_dev_init, (void *, const char *))                                          \
    X(void *, backend_dev_backend_reg, (void *))                                                 \
    X(void *, backend_reg_get_proc_address, (void *, const char *))                              \
    X(const char *, backend_buffer_name, (void *))                                               \
    X(bool, backend_buffer_is_host, (void *))                                                    \
    X(int, backend_buffer_get_usage, (void *))                                                   \
    X(int, backend_graph_compute, (void *, host_graph *))                                        \
    X(void, backend_free, (void *))

typedef struct {
#define X(result, name, parameters) result(*name) parameters;
    HOST_FUNCTIONS(X)
#undef X
    /* NULL in builds without the feature. */
    void (*add_sinks)(host_tensor *node, host_tensor *sinks);
    host_tensor *(*attention_with_rows)(void *, host_tensor *, host_tensor *, host_tensor *,
                                        host_tensor *, host_tensor *rows, float, float, float);
    void (*set_cpu_threads)(void *backend, int threads);
    void *cpu_device;
    int api_version;
    bool vectorised;  /* whether its products have code for AVX or NEON */
    int32_t computed; /* the flags of a node that is to be computed */
    int backend_slots, compute_slot;
} eke_host;

extern eke_host host;

/* Fills `host`. Returns NULL, or why this engine cannot be trusted with the kernels. */
const char *eke_host_inspect(void);

/* How many nodes read a tensor; -1 if that is not known, or if its caller reads it too. */
int eke_use_count(const host_graph *graph, const host_tensor *t);

#endif
