/* One pass over a block's mask, in stored order, that spares every head's job the same work. */
#include <string.h>

#include "kernel.h"

enum { WORDS = 4, RUN = WORDS * 4 };

static bool all_are(const uint16_t *mask, uint16_t value) {
    uint64_t words[WORDS], differing = 0;
    memcpy(words, mask, sizeof words);
    for (int i = 0; i < WORDS; i++) differing |= words[i] ^ value * 0x0001000100010001u;
    return !differing;
}

/* The first cell of [cell, end) that does not hold the value, or `end`. */
static int64_t skip(const uint16_t *mask, int64_t cell, int64_t end, uint16_t value) {
    while (cell + RUN <= end && all_are(mask + cell, value)) cell += RUN;
    while (cell < end && mask[cell] == value) cell++;
    return cell;
}

static int64_t skip_back(const uint16_t *mask, int64_t cell, int64_t end, uint16_t value) {
    while (cell + RUN <= end && all_are(mask + end - RUN, value)) end -= RUN;
    while (cell < end && mask[end - 1] == value) end--;
    return end;
}

void eke_fa_survey_mask(const eke_fa_problem *p, eke_fa_job *job) {
    int64_t first = p->n_cell, end = 0;
    job->clear = 0;
    job->clear_end = p->n_cell;
    if (!p->mask.data) return;
    for (int64_t token = job->token; token < job->token_end; token++) {
        const uint16_t *mask = mask_row(p, job->seq, token);
        const int64_t shown = skip(mask, 0, p->n_cell, HIDDEN);
        job->clear = eke_max(job->clear, shown);
        job->clear_end = skip(mask, job->clear, job->clear_end, 0);
        if (shown == p->n_cell) continue;
        first = eke_min(first, shown);
        end = skip_back(mask, eke_max(end, shown), p->n_cell, HIDDEN);
    }
    job->cell = eke_min(first, end);
    job->cell_end = end;
}
