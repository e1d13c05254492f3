/* What the library says on stderr. docs/kernel.md lists the lines. */
#include <stdio.h>
#include <string.h>

#include "../attention/kernel.h"
#include "../matmul/matmul.h"
#include "context.h"

#ifdef _WIN32
#include <windows.h>
static double now(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
}
#else
#include <time.h>
static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + (double)t.tv_nsec * 1e-9;
}
#endif

static const char *const regimes[] = {"decode", "batch", "prefill"};

static int regime_of(int64_t tokens) { return (tokens > 1) + (tokens > MAX_BATCH_TOKENS); }

/* The type that a node's time depends on: a product's weights, or attention's K. */
static int type_of(const host_tensor *node) {
    const host_tensor *input =
        node->input[!strcmp(host.op_name(node->op), eke_ops[OP_attention].node)];
    return input ? input->type : node->type;
}

/* Loading and attention have this prefix, and the other ops the next. */
void eke_say(const char *verb, const char *text) {
    fprintf(stderr, "eke-attention: %s %s\n", verb, text);
    fflush(stderr);
}

void eke_say_for_op(const char *verb, const eke_match *match, const char *text) {
    fprintf(stderr, "eke-kernels: %s %s %s %s\n", verb, eke_ops[match->op].name,
            host.type_name(type_of(match->first)), text);
    fflush(stderr);
}

static bool is_news(eke_report *r, uint64_t key) {
    for (int i = 0; i < r->said_count; i++)
        if (r->said[i] == key) return false;
    if (r->said_count == MOST_LABELS) return false;
    r->said[r->said_count++] = key;
    return true;
}

/* Small numbers, which no text's address is. */
static uint64_t case_key(int op, int64_t type, int64_t detail) {
    return (uint64_t)((detail * 64 + type) * OP_COUNT + op);
}

static void announce_attention(eke_report *r, const eke_call *call, int threads) {
    eke_fa_problem p;
    eke_fa_read_call(call, &p);
    const int regime = regime_of(p.n_token);
    if (is_news(r, case_key(OP_attention, p.k.type, 3 * p.v.type + regime))) {
        char path[64];
        snprintf(path, sizeof path, "%s %s %s %s", regimes[regime], eke_fa_layouts[p.k.type].name,
                 eke_fa_layouts[p.v.type].name, eke_fa_isa_name(switches.isa));
        eke_say("ran", path);
    }
    const char *const used[] = {
        p.soft_cap != 0 ? "soft-cap" : NULL,
        p.max_bias > 0 ? "alibi" : NULL,
        p.sinks ? "sinks" : NULL,
        p.row_list ? "row-list" : NULL,
        p.n_seq > 1 ? "sequences" : NULL,
        eke_fa_plan(&p, threads).teams > 1 ? "head-split" : NULL,
    };
    for (size_t i = 0; i < sizeof used / sizeof *used; i++)
        if (used[i] && is_news(r, (uintptr_t)used[i])) eke_say("used", used[i]);
}

void eke_announce(eke_report *r, const eke_match *match, int threads) {
    const eke_call *call = &match->call;
    if (match->op < 0) {
        if (is_news(r, (uintptr_t)match->declined)) eke_say("declined", match->declined);
    } else if (match->op == OP_attention) {
        announce_attention(r, call, threads);
    } else {
        static const char *const manners[] = {"plain",        "fused",    "copied",
                                              "fused,copied", "in-place", "fused,in-place"};
        const bool copied = match->op == OP_matmul && present(&call->in[PRODUCT_COPY]);
        const int manner = (match->nodes > 1) + 2 * copied + 4 * match->in_place;
        if (is_news(r, case_key(match->op, call->in[0].type, manner)))
            eke_say_for_op("ran", match, manners[manner]);
    }
}

void eke_charge_time(eke_report *r, const eke_match *match) {
    const double before = r->clock;
    r->clock = now();
    if (!match) return;
    const char *node = host.op_desc(match->first), *type = host.type_name(type_of(match->first));
    int i = 0;
    while (i < r->spent_count && (r->spent[i].node != node || r->spent[i].type != type ||
                                  r->spent[i].ours != (match->op >= 0)))
        i++;
    if (i == MOST_LABELS) return;
    if (i == r->spent_count) r->spent[r->spent_count++].seconds = 0;
    r->spent[i].node = node, r->spent[i].type = type, r->spent[i].ours = match->op >= 0;
    r->spent[i].seconds += r->clock - before;
}

/* In one write, so that the engine's own log cannot come into the line. */
void eke_say_times(eke_report *r) {
    char line[MOST_LABELS * 64] = "";
    for (int i = 0, length = 0; i < r->spent_count; i++)
        length += snprintf(line + length, sizeof line - (size_t)length, " %.24s/%.12s/%s=%.0f",
                           r->spent[i].node, r->spent[i].type, r->spent[i].ours ? "eke" : "stock",
                           r->spent[i].seconds * 1e9);
    fprintf(stderr, "eke-kernels: spent%s\n", line);
    fflush(stderr);
    r->spent_count = 0;
}
