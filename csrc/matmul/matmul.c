/* Products with quantised weights: out[row of x][r] = the sum over c of weights[r][c] * x[c], with
 * one matrix for all of x, or for each slot of each token the matrix of its expert.
 *
 * x is rounded to bytes first, so the output may overlap it. Its rows are then sorted into batches
 * that share a matrix, and a job takes some rows of the matrix for one batch. Each weight is read
 * once for a batch: decoded in registers for a few rows, or else a span at a time into L1. */
#include "matmul.h"

#include "../core/exponential.h"
#include "tile.h"
#include "weight_types.h"

enum {
    BATCH_ROWS = 256, /* a span of that many rows of x, and their sums, stay in L2 */
    /* Rows of the matrix in a job. Large batches take more, for each time that they are read. */
    SHORT_JOB = 2 * MAX_LANES,
    TALL_JOB = 2 * SHORT_JOB,
    LARGE_BATCH = 32,
    LEAST_LOOKAHEAD = 8192,
};

typedef struct {
    int32_t expert, first, count;
} batch;

typedef struct {
    const eke_call *call;
    const weight_type *type;
    int64_t columns, rows, experts, spans, x_rows, outputs;
    int64_t x_bytes; /* of one span of one row */
    int64_t job_rows, parts, thread_floats;
    /* The scratch memory: */
    char *x;          /* [spans][x_rows] of `activations` */
    int32_t *places;  /* [outputs], in order of expert: rows of the output */
    int32_t *offsets; /* [outputs]: where the row of x for each of those is in a span */
    int32_t *ends;    /* [experts + 1] */
    batch *batches;
    float *sums; /* for each thread, [2 matrices][job_rows / PANEL][batch's rows][PANEL] */
    size_t bytes;
} task;

static const weight_type *type_of(const eke_call *call) {
    return FOR_PATH(eke_weight_type)(call->in[PRODUCT_WEIGHTS].type);
}

static void *reserve(task *t, char *scratch, int64_t bytes) {
    const size_t start = t->bytes;
    t->bytes += (size_t)eke_round_up(bytes, CACHE_LINE);
    return scratch ? scratch + start : NULL;
}

static task lay_out(const eke_call *call, int threads, char *scratch) {
    const eke_tensor *w = &call->in[PRODUCT_WEIGHTS];
    task t = {call, type_of(call), w->extent[0], w->extent[1], .experts = w->extent[2]};
    t.spans = eke_div_up(t.columns, SPAN);
    t.x_rows = row_count(&call->in[PRODUCT_X]);
    t.x_bytes = activation_bytes(t.type->format());
    t.outputs = row_count(&call->out[0]);
    const bool tall = t.outputs >= LARGE_BATCH * t.experts && t.rows >= TALL_JOB * threads;
    t.job_rows = tall ? TALL_JOB : SHORT_JOB;
    t.parts = eke_div_up(t.rows, t.job_rows);
    t.thread_floats = 2 * t.job_rows * eke_min(t.outputs, BATCH_ROWS);
    t.x = reserve(&t, scratch, t.spans * t.x_rows * t.x_bytes);
    t.places = reserve(&t, scratch, 4 * t.outputs);
    t.offsets = reserve(&t, scratch, 4 * t.outputs);
    t.ends = reserve(&t, scratch, 4 * (t.experts + 1));
    t.batches = reserve(&t, scratch, (int64_t)sizeof(batch) * (t.experts + t.outputs / BATCH_ROWS));
    t.sums = reserve(&t, scratch, 4 * threads * t.thread_floats);
    return t;
}

static void quantise_row(void *self, int thread, int64_t row) {
    (void)thread;
    const task *t = self;
    const float *x = float_row(&t->call->in[PRODUCT_X], row);
    for (int64_t s = 0; s < t->spans; s++)
        t->type->shared->quantise(t->type->centre, x + s * SPAN,
                                  (int)eke_min(SPAN, t->columns - s * SPAN),
                                  (activations *)(t->x + (s * t->x_rows + row) * t->x_bytes));
}

/* An id that names no expert counts as the one after the last. */
static int64_t expert_of(const task *t, int32_t place) {
    const eke_tensor *ids = &t->call->in[PRODUCT_IDS];
    if (!present(ids)) return 0;
    const int32_t slots = (int32_t)ids->extent[0];
    const int32_t id = ((const int32_t *)tensor_at(ids, place / slots, 0, 0))[place % slots];
    return id >= 0 && id < t->experts ? id : t->experts;
}

/* A counting sort by expert. Returns the number of batches. */
static int64_t sort_into_batches(const task *t) {
    memset(t->ends, 0, (size_t)(t->experts + 1) * sizeof *t->ends);
    for (int32_t place = 0; place < t->outputs; place++) t->ends[expert_of(t, place)]++;
    batch *next = t->batches;
    for (int32_t expert = 0, first = 0; expert <= t->experts; expert++) {
        const int32_t end = first + t->ends[expert];
        t->ends[expert] = first;
        for (int32_t count; expert < t->experts && first < end; first += count) {
            count = (int32_t)eke_min(end - first, BATCH_ROWS);
            *next++ = (batch){expert, first, count};
        }
    }
    const int32_t sharing = (int32_t)(t->outputs / t->x_rows);
    for (int32_t place = 0; place < t->outputs; place++) {
        const int32_t at = t->ends[expert_of(t, place)]++;
        t->places[at] = place;
        t->offsets[at] = place / sharing * (int32_t)t->x_bytes;
    }
    return next - t->batches;
}

/* Fills sums[job_rows / PANEL][b->count][PANEL], from `row` of the first matrix or the second. */
static void multiply_rows(const task *t, const batch *b, bool second, int64_t row, float *sums) {
    const eke_tensor *w = &t->call->in[second ? PRODUCT_UP : PRODUCT_WEIGHTS];
    const eke_tensor *copy = &t->call->in[second ? PRODUCT_UP_COPY : PRODUCT_COPY];
    const bool interleaved = present(copy) && row % LANES == 0;
    const int64_t strip_bytes = LANES * w->stride[1], strips = t->job_rows / LANES;
    const char *start =
        interleaved ? copy->data + row * w->stride[1] : tensor_at(w, row, b->expert, 0);
    cursor from = {start, w->stride[1], (uintptr_t)start,
                   (const uint32_t *)t->call->in[PRODUCT_CODEBOOK].data};
    const int64_t x_stride = t->x_rows * t->x_bytes;

    if (b->count <= FEW && t->type->multiply[interleaved][b->count - 1]) {
        /* In place, a strip's rows are read side by side, so all of it must have arrived. */
        from.ahead += (uintptr_t)eke_max(LEAST_LOOKAHEAD, interleaved ? 0 : strip_bytes);
        for (int64_t s = 0; s < strips; s++) {
            from.at = start + s * strip_bytes;
            t->type->multiply[interleaved][b->count - 1](
                &from, t->columns, t->x, t->offsets + b->first, x_stride,
                sums + s / 2 * PANEL * b->count + s % 2 * LANES);
        }
        return;
    }

    unpacked decoded[2];
    const int row_bytes = SPAN / t->type->format().block * t->type->block_bytes; /* in a span */
    const int64_t span_bytes = row_bytes * (interleaved ? LANES : 1);
    const int64_t together = b->count < LARGE_BATCH ? 2 : strips;
    from.ahead += (uintptr_t)(together * strip_bytes);
    memset(sums, 0, (size_t)(t->job_rows * b->count) * sizeof *sums);
    for (int64_t first = 0; first < strips; first += together)
        for (int64_t span = 0; span < t->spans; span++)
            for (int64_t s = first; s < first + together; s += 2) {
                const int columns = (int)eke_min(SPAN, t->columns - span * SPAN);
                for (int i = 0; i < 2; i++) {
                    from.at = start + (s + i) * strip_bytes + span * span_bytes;
                    t->type->unpack[interleaved](&from, columns, decoded + i);
                }
                t->type->shared->multiply(decoded, columns, t->x + span * x_stride,
                                          t->offsets + b->first, sums + s * LANES * b->count,
                                          b->count, from.ahead, PANEL * row_bytes);
                from.ahead += (uintptr_t)(PANEL * row_bytes);
            }
}

static void run_job(void *self, int thread, int64_t index) {
    const task *t = self;
    const batch *b = &t->batches[index / t->parts];
    /* A last job that is short starts early, and leaves out the rows that another one writes. */
    const int64_t own = index % t->parts * t->job_rows, row = eke_min(own, t->rows - t->job_rows);
    float *sums = t->sums + thread * t->thread_floats, *ups = sums + t->thread_floats / 2;
    multiply_rows(t, b, false, row, sums);
    if (present(&t->call->in[PRODUCT_UP])) {
        multiply_rows(t, b, true, row, ups);
        for (int64_t i = 0; i < t->job_rows * b->count; i += LANES)
            vec_store(sums + i, vec_mul(vec_silu(vec_load(sums + i)), vec_load(ups + i)));
    }
    for (int64_t i = 0; i < b->count; i++) {
        float *out = (float *)t->call->out[0].data + t->places[b->first + i] * t->rows + row;
        for (int64_t r = 0; r < t->job_rows; r += PANEL) {
            const float *panel = sums + r * b->count + i * PANEL;
            if (row == own)
                memcpy(out + r, panel, PANEL * sizeof *out);
            else
                for (int64_t j = eke_max(0, own - row - r); j < PANEL; j++) out[r + j] = panel[j];
        }
    }
}

static void run(const eke_call *call, const eke_team *team) {
    task t = lay_out(call, team->threads, eke_aligned(team->scratch));
    eke_for(team, t.x_rows, t.x_rows * t.columns, quantise_row, &t);
    const int64_t batches = sort_into_batches(&t);
    for (int64_t i = t.ends[t.experts - 1]; i < t.outputs; i++)
        memset((float *)call->out[0].data + t.places[i] * t.rows, 0,
               (size_t)t.rows * sizeof(float));
    eke_for(team, batches * t.parts, t.outputs * t.rows * t.columns / 8, run_job, &t);
}

static size_t scratch_bytes(const eke_call *call, int threads) {
    return lay_out(call, threads, NULL).bytes + CACHE_LINE;
}

static const char *decline_weights(const eke_call *call) {
    const eke_tensor *w = &call->in[PRODUCT_WEIGHTS], *up = &call->in[PRODUCT_UP];
    const weight_type *type = type_of(call);
    if (!type || w->stride[0] != type->block_bytes) return "this weight type";
    if (call->in[PRODUCT_CODEBOOK].extent[0] != type->entries) return "a type without its codebook";
    if (type->entries && (present(&call->in[PRODUCT_COPY]) || present(&call->in[PRODUCT_UP_COPY])))
        return "a copy of a type with a codebook";
    if (w->extent[1] < SHORT_JOB) return "a matrix of fewer than 32 rows";
    if (w->extent[0] % type->format().block || w->extent[3] != 1 ||
        w->stride[1] != w->extent[0] / type->format().block * type->block_bytes)
        return "weights that are not contiguous matrices";
    if (present(up) && (up->type != w->type || memcmp(up->extent, w->extent, sizeof w->extent) ||
                        memcmp(up->stride, w->stride, sizeof w->stride)))
        return "two matrices that are not alike";
    return NULL;
}

static const char *decline_either(const eke_call *call) {
    const eke_tensor *x = &call->in[PRODUCT_X], *out = &call->out[0];
    const eke_tensor *w = &call->in[PRODUCT_WEIGHTS];
    if (!has_float_rows(x) || !is_contiguous_floats(out) || x->extent[0] != w->extent[0] ||
        out->extent[0] != w->extent[1])
        return "activations that are not rows of f32";
    if (row_count(out) > INT32_MAX / (int64_t)sizeof(activations)) return "millions of rows";
    /* The others say how precise a GPU has to be. */
    if (call->parameter[1].bits || has_parameters_from(call, 4)) return "an unknown parameter";
    return decline_weights(call);
}

static const char *decline_matmul(const eke_call *call) {
    if (call->in[PRODUCT_WEIGHTS].extent[2] != 1 || present(&call->in[PRODUCT_IDS]) ||
        row_count(&call->in[PRODUCT_X]) != row_count(&call->out[0]))
        return "more than one matrix";
    return decline_either(call);
}

static const char *decline_experts(const eke_call *call) {
    const eke_tensor *ids = &call->in[PRODUCT_IDS], *x = &call->in[PRODUCT_X];
    if (ids->type != EKE_I32 || ids->stride[0] != 4 ||
        x->extent[2] * x->extent[3] != ids->extent[1] ||
        (x->extent[1] != 1 && x->extent[1] != ids->extent[0]) ||
        row_count(&call->out[0]) != value_count(ids))
        return "ids that are not a row for each token";
    return present(&call->in[PRODUCT_COPY]) ? "a copy of the experts" : decline_either(call);
}

DEFINE_OP(matmul, decline_matmul, scratch_bytes, run);
DEFINE_OP(experts, decline_experts, scratch_bytes, run);

/* Makes PRODUCT_COPY, which is as large as the weights, and good for this instruction set only. */

static void interleave_strip(void *self, int thread, int64_t strip) {
    (void)thread;
    const eke_call *call = self;
    const eke_tensor *w = &call->in[PRODUCT_WEIGHTS];
    const char *start = tensor_at(w, strip * LANES, 0, 0);
    cursor from = {start, w->stride[1], (uintptr_t)start + LANES * (uintptr_t)w->stride[1], NULL};
    type_of(call)->interleave(&from, w->extent[0], call->out[0].data + (start - w->data));
}

static void interleave(const eke_call *call, const eke_team *team) {
    const eke_tensor *w = &call->in[PRODUCT_WEIGHTS];
    eke_for(team, w->extent[1] / LANES, value_count(w), interleave_strip, (void *)call);
}

static const char *decline_interleave(const eke_call *call) {
    return type_of(call) && type_of(call)->entries ? "a type with a codebook"
                                                   : decline_weights(call);
}

DEFINE_OP(interleave, decline_interleave, NULL, interleave);
