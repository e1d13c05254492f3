/* The self-check of any op, under EKE_COMPARE: it runs beside the engine's own nodes, on whatever a
 * real model gives them, and the engine's results are the ones that go on. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "context.h"

static int64_t bytes_of(const eke_tensor *t) { return present(t) ? spanned_bytes(t) : 0; }

static eke_call moved_to(const eke_call *call, char *memory) {
    eke_call moved = *call;
    moved.out[0].data = memory, moved.out[1].data = memory + bytes_of(&call->out[0]);
    return moved;
}

char *eke_run_aside(const eke_match *match, const eke_team *team) {
    char *memory = malloc((size_t)(bytes_of(&match->call.out[0]) + bytes_of(&match->call.out[1])));
    if (!memory) return NULL;
    const eke_call call = moved_to(&match->call, memory);
    eke_run(match->op, &call, team);
    return memory;
}

/* Over the length of the engine's; NaN if either has one. */
static double distance(const eke_tensor *ours, const eke_tensor *theirs) {
    double apart = 0, length = 0;
    for (int64_t row = 0; row < row_count(ours); row++) {
        const float *a = float_row(ours, row), *b = float_row(theirs, row);
        for (int64_t i = 0; i < ours->extent[0]; i++)
            apart += (double)(a[i] - b[i]) * (a[i] - b[i]), length += (double)b[i] * b[i];
    }
    return apart == 0 ? 0 : sqrt(apart / length);
}

void eke_compare(const eke_match *match, char *memory) {
    double error = memory ? 0 : NAN;
    for (int i = 0; memory && i < EKE_OUTPUTS; i++) {
        const eke_call ours = moved_to(&match->call, memory);
        const double own = distance(&ours.out[i], &match->call.out[i]);
        if (own > error || isnan(own)) error = own;
    }
    free(memory);
    char text[32];
    snprintf(text, sizeof text, "%.3g", isnan(error) ? INFINITY : error);
    eke_say_for_op(error <= eke_ops[match->op].limit ? "agreed" : "differed", match, text);
}
