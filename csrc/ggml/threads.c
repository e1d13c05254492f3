/* Runs the kernel as a one-node graph on an instance of the engine's own CPU backend. With any
 * OpenMP runtime that puts it on the threads which compute the rest of the model; a pool of our own
 * would fight them for cores while they spin. Without OpenMP ggml starts threads for each call, and
 * eke passes --poll 0 so that the engine's others sleep meanwhile. */
#include "host.h"

static void enter(host_tensor *out, const host_tensor *in, int thread, int threads, void *self) {
    (void)out, (void)in, (void)threads;
    const eke_lent_threads *lent = self;
    if (thread < lent->wanted) lent->work(lent->arg, thread);
}

bool eke_lent_threads_open(eke_lent_threads *lent) {
    enum { EVERY_THREAD = -1 };
    lent->available = 1;
    lent->cpu_backend = host.backend_dev_init(host.cpu_device, NULL);
    lent->arena = host.init((host_arena){1 << 14, NULL, false});
    if (!lent->cpu_backend || !lent->arena) return false;
    host_tensor *unused = host.new_tensor_4d(lent->arena, HOST_F32, 1, 1, 1, 1);
    lent->graph = host.new_graph_custom(lent->arena, 4, false);
    host.build_forward_expand(lent->graph,
                              host.map_custom1(lent->arena, unused, enter, EVERY_THREAD, lent));
    return true;
}

void eke_lent_threads_close(eke_lent_threads *lent) {
    if (lent->cpu_backend) host.backend_free(lent->cpu_backend);
    if (lent->arena) host.free(lent->arena);
}

void eke_lent_threads_run(void *self, int threads, eke_fa_work work, void *arg) {
    eke_lent_threads *lent = self;
    lent->work = work;
    lent->arg = arg;
    lent->wanted = threads;
    /* Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out. */
    host.set_cpu_threads(lent->cpu_backend, lent->available);
    if (host.backend_graph_compute(lent->cpu_backend, lent->graph) != HOST_OK) work(arg, 0);
}
