/* The vector algorithm. It is compiled once for each instruction set.
 *
 * Both halves go through the cache a tile at a time, and finish a tile for all the job's heads
 * before the next, which is the cache's stored order. */
#include "../../simd/simd.h"
#include "narrow.h"
#include "wide.h"

/* The wide half is cheaper for each row, but stages every tile and pays for empty lanes. Its cost
 * is in tenths of what a row costs the narrow half, as measured with AVX2. */
static bool suits_wide(int64_t rows, bool integers) {
    const int64_t lanes = eke_round_up(rows, LANES);
    return (integers ? 20 + 6 * lanes : 50 + 7 * lanes) <= 10 * rows;
}

int64_t FOR_PATH(eke_attend)(const eke_fa_problem *p, const eke_fa_job *job, eke_fa_state state,
                             float *scratch) {
    reader k, v;
    open_reader(&k, p, &p->k, p->dk, &scratch);
    open_reader(&v, p, &p->v, p->dv, &scratch);
    return suits_wide(rows_per_head(p, job), k.integers && v.integers)
               ? attend_wide(p, job, state, &k, &v, scratch)
               : attend_narrow(p, job, state, &k, &v, scratch);
}
