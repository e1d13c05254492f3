/* out = x / sqrt(the mean of x^2 + epsilon) for each row x of in[0], where epsilon is the call's
 * first parameter. If there is an in[1], it is one row, which multiplies them all. */
#include <math.h>

#include "../simd/simd.h"

enum { JOB_VALUES = 2048 };

static int64_t job_rows(const eke_call *call) {
    return eke_div_up(JOB_VALUES, call->in[0].extent[0]);
}

static void run_job(void *self, int thread, int64_t index) {
    (void)thread;
    const eke_call *call = self;
    const int64_t width = call->in[0].extent[0], first = index * job_rows(call);
    const int64_t end = eke_min(first + job_rows(call), row_count(&call->in[0]));
    const float *weights = (const float *)call->in[1].data;
    for (int64_t row = first; row < end; row++) {
        const float *x = float_row(&call->in[0], row);
        float *out = (float *)call->out[0].data + row * width;
        vec sums[2] = {vec_all(0), vec_all(0)};
        for (int64_t i = 0; i < width; i += 2 * LANES)
            EACH(j, 2)
                sums[j] =
                    vec_fma(vec_load(x + i + j * LANES), vec_load(x + i + j * LANES), sums[j]);
        const float mean = vec_sum(vec_add(sums[0], sums[1])) / (float)width;
        const vec scale = vec_all(1 / sqrtf(mean + call->parameter[0].real));
        for (int64_t i = 0; i < width; i += LANES) {
            const vec scaled = vec_mul(vec_load(x + i), scale);
            vec_store(out + i, weights ? vec_mul(scaled, vec_load(weights + i)) : scaled);
        }
    }
}

static void run(const eke_call *call, const eke_team *team) {
    const eke_tensor *x = &call->in[0];
    eke_for(team, eke_div_up(row_count(x), job_rows(call)), value_count(x), run_job, (void *)call);
}

static const char *decline(const eke_call *call) {
    const eke_tensor *x = &call->in[0], *weights = &call->in[1], *out = &call->out[0];
    if (!has_float_rows(x) || !is_contiguous_floats(out)) return "inputs that are not rows of f32";
    if (x->extent[0] % (2 * MAX_LANES)) return "a width that is not a multiple of 32";
    if (present(weights) && (!has_float_rows(weights) || value_count(weights) != x->extent[0] ||
                             row_count(weights) != 1 || overlap(out, weights)))
        return "weights that are not one row";
    if (!can_overwrite(out, x)) return "an output that overlaps its input";
    return has_parameters_from(call, 1) ? "an unknown parameter" : NULL;
}

DEFINE_OP(rms_norm, decline, NULL, run);
