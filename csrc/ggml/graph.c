/* Runs a graph on the engine's own CPU backend, from a list of nodes of our making. Each run of
 * nodes that the ops take is replaced in that list by one custom node, the hook, at which the
 * engine's threads carry out the next actions. The engine's own nodes are never changed. */
#include <stdlib.h>

#include "context.h"

enum verb {
    RUN,
    RUN_ASIDE, /* before the engine runs the same nodes */
    COMPARE,   /* after it has */
    NOTE,      /* that the engine has run them */
};

typedef struct {
    enum verb verb;
    int match;
    int hook; /* its place in the list */
} action;

typedef struct {
    void *data;
    size_t bytes;
} buffer;

struct eke_context {
    void *arena;
    host_tensor *hook;
    buffer work, list, matches, actions, scratch;
    int list_length, action_count, next_action;
    bool out_of_memory;
    char *aside;
    eke_copies *copies;
    eke_report report;
    lent_threads threads;
};

/* What it held is lost if it has to grow. */
static bool make_room(buffer *b, size_t bytes) {
    if (bytes <= b->bytes) return true;
    free(b->data);
    b->data = malloc(bytes);
    b->bytes = b->data ? bytes : 0;
    return b->data;
}

static void act(eke_context *c, const action *a, int threads) {
    eke_match *match = (eke_match *)c->matches.data + a->match;
    if (a->verb == RUN || a->verb == RUN_ASIDE) {
        eke_team team = {switches.isa, threads, NULL, eke_lead, &c->threads};
        if (match->op == OP_matmul) eke_attach_copies(&c->copies, &match->call, &team);
        c->out_of_memory |=
            !make_room(&c->scratch, eke_scratch_bytes(match->op, &match->call, &team));
        if (c->out_of_memory) return;
        team.scratch = c->scratch.data;
        if (a->verb == RUN)
            eke_run(match->op, &match->call, &team);
        else
            c->aside = eke_run_aside(match, &team);
        eke_announce(&c->report, match, threads);
    }
    if (a->verb == COMPARE) eke_compare(match, c->aside), c->aside = NULL;
    if (switches.profile) eke_charge_time(&c->report, match);
}

static void enter(host_tensor *out, const host_tensor *in, int thread, int threads, void *self) {
    (void)out, (void)in;
    eke_context *c = self;
    if (thread) {
        eke_follow(&c->threads, thread);
        return;
    }
    const action *actions = c->actions.data;
    const int hook = actions[c->next_action].hook;
    c->threads.threads = threads;
    while (c->next_action < c->action_count && actions[c->next_action].hook == hook)
        act(c, &actions[c->next_action++], (int)eke_min(threads, EKE_MAX_THREADS));
    eke_dismiss(&c->threads);
}

static void add_nodes(eke_context *c, host_tensor *const *nodes, int count) {
    for (int i = 0; i < count; i++) ((host_tensor **)c->list.data)[c->list_length++] = nodes[i];
}

static void add_action(eke_context *c, enum verb verb, int match) {
    host_tensor **list = c->list.data;
    if (!c->list_length || list[c->list_length - 1] != c->hook) add_nodes(c, &c->hook, 1);
    ((action *)c->actions.data)[c->action_count++] = (action){verb, match, c->list_length - 1};
}

/* A node that is already listed gives its place to a tensor that takes no work. */
static void skip_node(eke_context *c, const host_tensor *node) {
    host_tensor **place = (host_tensor **)c->list.data + c->list_length - 1;
    while (*place != node) place--;
    *place = c->hook->input[0];
}

static bool make_list(eke_context *c, const host_graph *graph) {
    const size_t most = (size_t)graph->count + 1;
    if (!make_room(&c->work, most * sizeof(void *)) ||
        !make_room(&c->list, 3 * most * sizeof(void *)) ||
        !make_room(&c->matches, most * sizeof(eke_match)) ||
        !make_room(&c->actions, 2 * most * sizeof(action)))
        return false;
    host_tensor **work = c->work.data;
    int count = 0;
    for (int i = 0; i < graph->count; i++)
        if (eke_ops_for(graph->nodes[i]) != IS_VIEW) work[count++] = graph->nodes[i];

    c->list_length = c->action_count = c->next_action = 0;
    for (int i = 0, kept = 0; i < count;) {
        eke_match *match = (eke_match *)c->matches.data + kept;
        eke_match_nodes(graph, work + i, count - i, match);
        const bool ours = match->op >= 0;
        if (match->op == OP_delta_net) {
            const host_tensor *needless = eke_read_state_in_place(graph, work, i, &match->call);
            if (needless && !switches.compare) skip_node(c, needless);
            match->in_place = needless;
        }
        if (ours) add_action(c, switches.compare ? RUN_ASIDE : RUN, kept);
        if (!ours || switches.compare) add_nodes(c, work + i, match->nodes);
        if (ours && switches.compare) add_action(c, COMPARE, kept);
        if (!ours && switches.profile) add_action(c, NOTE, kept);
        if (match->declined) eke_announce(&c->report, match, 0);
        kept += ours || switches.profile;
        i += match->nodes;
    }
    return true;
}

int eke_compute(eke_context *c, host_graph *graph, int (*stock)(void *, host_graph *),
                void *backend) {
    if (!make_list(c, graph)) return HOST_OUT_OF_MEMORY;
    if (!c->action_count) return stock(backend, graph);
    host_tensor **const nodes = graph->nodes;
    const int count = graph->count;
    graph->nodes = c->list.data, graph->count = c->list_length;
    c->out_of_memory = false;
    eke_reset_threads(&c->threads);
    if (switches.profile) eke_charge_time(&c->report, NULL);
    const int status = stock(backend, graph);
    if (switches.profile) eke_say_times(&c->report);
    graph->nodes = nodes, graph->count = count;
    return c->out_of_memory ? HOST_OUT_OF_MEMORY : status;
}

eke_context *eke_open_context(void) {
    enum { EVERY_THREAD = -1 };
    eke_context *c = calloc(1, sizeof *c);
    if (!c || !(c->arena = host.init((host_arena){1 << 12, NULL, false}))) return free(c), NULL;
    host_tensor *unused = host.new_tensor_4d(c->arena, EKE_F32, 1, 1, 1, 1);
    c->hook = host.map_custom1(c->arena, unused, enter, EVERY_THREAD, c);
    c->hook->flags |= host.computed;
    return c;
}

void eke_close_context(eke_context *c) {
    if (!c) return;
    host.free(c->arena);
    eke_free_copies(c->copies);
    free(c->work.data), free(c->list.data), free(c->matches.data), free(c->actions.data);
    free(c->scratch.data), free(c->aside), free(c);
}
