/* What the library keeps for each of the engine's CPU backends, and the parts that work on it. A
 * llama.cpp context has one backend, so a draft model shares nothing here with its target. */
#ifndef EKE_CONTEXT_H
#define EKE_CONTEXT_H

#include "host.h"

/* Read from the environment as the library loads; see entry.c. */
typedef struct {
    int isa;
    bool on[OP_COUNT];
    bool compare, profile;
    long copy_kib; /* what is left for interleaved copies, in the whole process */
} eke_switches;

extern eke_switches switches;

/* threads.c: the engine's own threads, lent to the ops for the length of one node. */

typedef struct {
    char own_cache_line[CACHE_LINE];
    long round;
    eke_work work; /* NULL dismisses the followers */
    void *arg;
    int wanted, threads;
    char another_cache_line[CACHE_LINE];
    long finished;
    char last_cache_line[CACHE_LINE];
    long seen[EKE_MAX_THREADS]; /* the last round of each follower */
} lent_threads;

/* Before each graph, since the number of threads changes between them. */
void eke_reset_threads(lent_threads *lent);
/* Thread 0 runs this eke_runner as often as it likes, and then dismisses the others, which follow.
 */
void eke_lead(void *lent, int threads, eke_work work, void *arg);
void eke_dismiss(lent_threads *lent);
void eke_follow(lent_threads *lent, int thread);

/* patterns.c: from nodes to calls. */

typedef struct {
    int op;    /* or -1 for nodes that stay with the engine */
    int nodes; /* how many it stands for */
    const host_tensor *first;
    const char *declined; /* why attention stays with the engine */
    bool in_place;        /* whether a delta net reads its state from the cache */
    eke_call call;
} eke_match;

enum { IS_VIEW = 1 << OP_COUNT };

/* A bit for each op that is on and starts at this kind of node, or IS_VIEW if it takes no work. */
int eke_ops_for(const host_tensor *node);
eke_call eke_node_as_call(const host_tensor *node);

/* Matches as many of the nodes as one op can take, from the first. None of them is a view. */
void eke_match_nodes(const host_graph *graph, host_tensor *const *nodes, int count,
                     eke_match *found);

/* state.c: points the call for nodes[index], a delta net, at the cache. Returns the earlier node
 * that this makes needless, or NULL if it has changed nothing. */
const host_tensor *eke_read_state_in_place(const host_graph *graph, host_tensor *const *nodes,
                                           int index, eke_call *call);

/* codebooks.c */

void eke_learn_codebooks(void);
eke_tensor eke_codebook(int64_t type);

/* copies.c: interleaved copies of dense weights. */

typedef struct eke_copies eke_copies;

/* Fills in the copies that a call of `matmul` asks for, making them if the budget allows. */
void eke_attach_copies(eke_copies **copies, eke_call *call, const eke_team *team);
void eke_free_copies(eke_copies *copies);

/* check.c and check_attention.c: the self-checks. */

/* Runs a match into memory of its own, and returns that, or NULL if there is none to be had. */
char *eke_run_aside(const eke_match *match, const eke_team *team);
/* After the engine has run the same nodes, says how far apart the two are, and frees that memory.
 */
void eke_compare(const eke_match *match, char *ours);

/* Runs every path of attention beside the engine's own, and describes the outcome. Returns whether
 * they agree. */
bool eke_check_attention(int isa, char *outcome, size_t room);

/* report.c: the lines on stderr that engine/logs/kernel_log.py reads. */

enum { MOST_LABELS = 256 };

typedef struct {
    uint64_t said[MOST_LABELS];
    int said_count;
    struct {
        const char *node, *type;
        bool ours;
        double seconds;
    } spent[MOST_LABELS];
    int spent_count;
    double clock;
} eke_report;

void eke_say(const char *verb, const char *text);
void eke_say_for_op(const char *verb, const eke_match *match, const char *text);
/* Once for each case: what ran, or why attention did not. */
void eke_announce(eke_report *report, const eke_match *match, int threads);
/* Charges the time since the last call to a match, or to nothing if that is NULL. */
void eke_charge_time(eke_report *report, const eke_match *match);
void eke_say_times(eke_report *report);

/* graph.c: runs a graph, with the ops in place of the nodes that they take. */

typedef struct eke_context eke_context;

eke_context *eke_open_context(void);
void eke_close_context(eke_context *context);
int eke_compute(eke_context *context, host_graph *graph, int (*stock)(void *, host_graph *),
                void *backend);

/* hook.c */

void eke_hook_devices(void);

#endif
