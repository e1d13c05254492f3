#include "ops.h"

#define X(with, name, node, inputs, limit) {#name, node, inputs, limit},
const eke_op eke_ops[OP_COUNT] = {EKE_OPS(X, )};

int eke_fa_interface(void) { return EKE_INTERFACE; }

const char *eke_op_name(int op) { return op >= 0 && op < OP_COUNT ? eke_ops[op].name : NULL; }

const char *eke_decline_reason(int op, int isa, const eke_call *call) {
    return eke_find_kernel(op, isa)->decline(call);
}

size_t eke_scratch_bytes(int op, const eke_call *call, const eke_team *team) {
    const eke_kernel *kernel = eke_find_kernel(op, team->isa);
    return kernel->scratch_bytes ? kernel->scratch_bytes(call, team->threads) : 0;
}

void eke_run(int op, const eke_call *call, const eke_team *team) {
    eke_find_kernel(op, team->isa)->run(call, team);
}
