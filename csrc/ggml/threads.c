/* All the engine's threads enter a custom node together, and ggml gives them no barrier inside it.
 * So the first leads, and the others wait for the work that it hands out. */
#include <string.h>

#include "../core/atomics.h"
#include "context.h"

#ifdef _WIN32
#include <windows.h>
#define YIELD() SwitchToThread()
#define RELAX() YieldProcessor()
#else
#include <sched.h>
#define YIELD() sched_yield()
#ifdef __x86_64__
#define RELAX() __builtin_ia32_pause()
#else
#define RELAX() (void)0
#endif
#endif

/* It yields after a while, in case the thread that it waits for has no core. */
static void await(long *counter, long value) {
    enum { SPINS = 2000 };
    for (int spins = 0; atomic_read(counter) < value; spins += spins < SPINS)
        if (spins < SPINS)
            RELAX();
        else
            YIELD();
}

void eke_reset_threads(lent_threads *lent) { memset(lent, 0, sizeof *lent); }

void eke_lead(void *self, int threads, eke_work work, void *arg) {
    lent_threads *lent = self;
    const long all_finished = atomic_read(&lent->finished) + lent->threads - 1;
    lent->work = work, lent->arg = arg, lent->wanted = threads;
    atomic_add(&lent->round, 1);
    work(arg, 0);
    await(&lent->finished, all_finished);
}

/* It need not wait, since the engine's barrier comes before the next round. */
void eke_dismiss(lent_threads *lent) {
    lent->work = NULL;
    atomic_add(&lent->round, 1);
}

void eke_follow(lent_threads *lent, int thread) {
    long round = lent->seen[thread];
    for (await(&lent->round, ++round); lent->work; await(&lent->round, ++round)) {
        if (thread < lent->wanted) lent->work(lent->arg, thread);
        atomic_add(&lent->finished, 1);
    }
    lent->seen[thread] = round;
}
