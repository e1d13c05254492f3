/* Shares an op's work among a team's threads, and starts threads for callers that lend none. */
#include "atomics.h"
#include "ops.h"

#ifdef _WIN32
#include <windows.h>
typedef HANDLE thread_handle;
#define THREAD_RESULT DWORD WINAPI
#define START(w) (((w)->handle = CreateThread(NULL, 0, enter, w, 0, NULL)) != NULL)
#define JOIN(w) (WaitForSingleObject((w)->handle, INFINITE), CloseHandle((w)->handle))
#else
#include <pthread.h>
typedef pthread_t thread_handle;
#define THREAD_RESULT void *
#define START(w) (pthread_create(&(w)->handle, NULL, enter, w) == 0)
#define JOIN(w) pthread_join((w)->handle, NULL)
#endif

typedef struct {
    eke_work work;
    void *arg;
    int index;
    thread_handle handle;
} worker;

static THREAD_RESULT enter(void *self) {
    const worker *w = self;
    w->work(w->arg, w->index);
    return 0;
}

static void spawn(int threads, eke_work work, void *arg) {
    worker workers[EKE_MAX_THREADS];
    int started = 1;
    /* When the system refuses a thread, the others take its jobs. */
    for (; started < threads; started++) {
        workers[started] = (worker){.work = work, .arg = arg, .index = started};
        if (!START(&workers[started])) break;
    }
    work(arg, 0);
    for (int i = 1; i < started; i++) JOIN(&workers[i]);
}

void eke_fork(const eke_team *team, int threads, eke_work work, void *arg) {
    if (team->runner)
        team->runner(team->runner_context, threads, work, arg);
    else
        spawn(threads, work, arg);
}

typedef struct {
    eke_step step;
    void *arg;
    int64_t count;
    int threads;
    struct {
        char own_cache_line[CACHE_LINE - sizeof(long)];
        long taken;
    } shares[EKE_MAX_THREADS];
} loop;

/* Each thread starts on a run of its own, so that what it prefetches is what it reads next. Then it
 * helps the others. */
static void take_shares(void *self, int thread) {
    loop *l = self;
    const eke_step step = l->step;
    for (int turn = 0; turn < l->threads; turn++) {
        const int share = (thread + turn) % l->threads;
        const int64_t first = l->count * share / l->threads;
        const int64_t length = l->count * (share + 1) / l->threads - first;
        long *taken = &l->shares[share].taken;
        if (turn && atomic_read(taken) >= length) continue;
        for (int64_t i; (i = atomic_add(taken, 1)) < length;) step(l->arg, thread, first + i);
    }
}

void eke_for(const eke_team *team, int64_t count, int64_t values, eke_step step, void *arg) {
    enum { VALUES_FOR_A_THREAD = 4096 }; /* fewer take less time than handing them over */
    loop l;
    l.threads = (int)eke_min(team->threads, eke_min(count, values / VALUES_FOR_A_THREAD));
    if (l.threads <= 1) {
        for (int64_t i = 0; i < count; i++) step(arg, 0, i);
        return;
    }
    l.step = step, l.arg = arg, l.count = count;
    for (int i = 0; i < l.threads; i++) l.shares[i].taken = 0;
    eke_fork(team, l.threads, take_shares, &l);
}
