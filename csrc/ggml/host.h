/* The ggml that has loaded this library, as far as eke needs to know it. Nothing is linked and no
 * ggml header is used: functions are looked up at run time, and layouts are checked against live
 * objects before anything depends on them, since they move even within one API version. */
#ifndef EKE_HOST_H
#define EKE_HOST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "../eke_attention.h"

enum { HOST_F32 = 0, HOST_F16 = 1, HOST_Q8_0 = 8, HOST_I32 = 26 };
enum {
    HOST_Q,
    HOST_K,
    HOST_V,
    HOST_MASK,
    HOST_SINKS,
    HOST_ROW_LIST
}; /* an attention node's inputs */
enum { HOST_CPU_DEVICE = 0, HOST_ACCELERATOR = 3 };
enum { HOST_OK = 0, HOST_OUT_OF_MEMORY = -2 };
enum {
    HOST_INPUTS = 10,
    HOST_PARAMETERS = 16,
    HOST_DEVICE_SLOTS = 15,
    HOST_MAX_BACKEND_SLOTS = 16
};

/* The leading fields of a graph node. */
typedef struct host_tensor {
    int32_t type;
    void *buffer;
    int64_t extent[4];
    size_t stride[4];
    int32_t op;
    union {
        int32_t bits;
        float real;
    } parameter[HOST_PARAMETERS];
    int32_t flags;
    struct host_tensor *input[HOST_INPUTS];
    struct host_tensor *view_of;
    size_t view_offset;
    void *data;
} host_tensor;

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
    X(void *, new_graph_custom, (void *, size_t, bool))                                          \
    X(void, build_forward_expand, (void *, host_tensor *))                                       \
    X(int, graph_n_nodes, (void *))                                                              \
    X(host_tensor *, graph_node, (void *, int))                                                  \
    X(void *, backend_dev_by_type, (int))                                                        \
    X(void *, backend_dev_by_name, (const char *))                                               \
    X(void *, backend_dev_init, (void *, const char *))                                          \
    X(void *, backend_dev_backend_reg, (void *))                                                 \
    X(void *, backend_dev_host_buffer_type, (void *))                                            \
    X(void *, backend_reg_get_proc_address, (void *, const char *))                              \
    X(void *, backend_cpu_buffer_type, (void))                                                   \
    X(bool, backend_buft_is_host, (void *))                                                      \
    X(int, backend_graph_compute, (void *, void *))                                              \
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
    int attention_op;
    int backend_slots, compute_slot;
} eke_host;

extern eke_host host;

/* ggml's number for each eke_fa_type. */
extern const int eke_host_types[EKE_FA_OTHER];

/* Fills `host`. Returns NULL, or why this engine cannot be trusted with the kernel. */
const char *eke_host_inspect(void);

/* Reads an attention node as a problem. Returns NULL, or what about it the kernel declines. */
const char *eke_read_node(const host_tensor *node, eke_fa_problem *p);

/* Runs every path of the kernel beside the engine's own attention, and describes the outcome.
 * Returns whether they agree. */
bool eke_check_paths(int isa, char *outcome, size_t room);

/* The engine's own CPU threads, lent to the kernel. */
typedef struct {
    void *arena, *graph, *cpu_backend;
    eke_fa_work work;
    void *arg;
    int wanted;    /* by the current run */
    int available; /* as the engine last set it */
} eke_lent_threads;

bool eke_lent_threads_open(eke_lent_threads *lent);
void eke_lent_threads_close(eke_lent_threads *lent);
void eke_lent_threads_run(void *lent, int threads, eke_fa_work work, void *arg);

#endif
