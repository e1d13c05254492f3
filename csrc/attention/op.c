/* Attention as a row of the table of ops. call.c says what a call holds. */
#include "kernel.h"

static const char *decline(const eke_call *call) {
    eke_fa_problem p;
    return eke_fa_read_call(call, &p);
}

static size_t scratch_bytes(const eke_call *call, int threads) {
    eke_fa_problem p;
    eke_fa_read_call(call, &p);
    return eke_fa_workspace_bytes(&p, threads);
}

static void run(const eke_call *call, const eke_team *team) {
    eke_fa_problem p;
    eke_fa_read_call(call, &p);
    eke_fa_run(&p, &(eke_fa_options){*team, NULL});
}

DEFINE_OP(attention, decline, scratch_bytes, run);
