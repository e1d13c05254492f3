/* The runner for callers without threads to lend. Inside llama.cpp, ggml/threads.c is used. */
#include "kernel.h"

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
    eke_fa_work work;
    void *arg;
    int index;
    thread_handle handle;
} worker;

static THREAD_RESULT enter(void *self) {
    const worker *w = self;
    w->work(w->arg, w->index);
    return 0;
}

void eke_fa_spawn_threads(void *context, int threads, eke_fa_work work, void *arg) {
    (void)context;
    worker workers[EKE_FA_MAX_THREADS];
    int started = 1;
    /* When the system refuses a thread, the others take its jobs. */
    for (; started < threads; started++) {
        workers[started] = (worker){.work = work, .arg = arg, .index = started};
        if (!START(&workers[started])) break;
    }
    work(arg, 0);
    for (int i = 1; i < started; i++) JOIN(&workers[i]);
}
