/* Makes a convolution's input: each channel's last few values, in[0], and then its new ones, in[1].
 * Those arrive transposed, so a job takes whole cache lines of channels. */
#include "../simd/simd.h"

enum { CHANNELS = 64 };

static void run_job(void *self, int thread, int64_t index) {
    (void)thread;
    const eke_call *call = self;
    const eke_tensor *out = &call->out[0];
    const int64_t channel = index * CHANNELS % out->extent[1],
                  sequence = index * CHANNELS / out->extent[1];
    const int64_t to_stride = out->stride[1] / 4;
    float *to = (float *)tensor_at(out, channel, sequence, 0);
    for (const eke_tensor *part = call->in; part < call->in + 2; part++) {
        const char *start = tensor_at(part, channel, sequence, 0);
        const int64_t from_stride = part->stride[1] / 4;
        int64_t t = 0;
        for (; from_stride == 1 && t + LANES <= part->extent[0]; t += LANES, to += LANES)
            for (int64_t c = 0; c < CHANNELS; c += 4) {
                words four[4];
                words_transpose(four, start + t * part->stride[0] + 4 * c, part->stride[0]);
                EACH(i, 4) words_store(to + (c + i) * to_stride, four[i]);
            }
        for (; t < part->extent[0]; t++, to++) {
            const float *from = (const float *)(start + t * part->stride[0]);
            for (int64_t c = 0; c < CHANNELS; c++) to[c * to_stride] = from[c * from_stride];
        }
    }
}

static void run(const eke_call *call, const eke_team *team) {
    const eke_tensor *out = &call->out[0];
    eke_for(team, row_count(out) / CHANNELS, value_count(out), run_job, (void *)call);
}

static const char *decline(const eke_call *call) {
    const eke_tensor *out = &call->out[0];
    const bool floats = call->in[0].type == EKE_F32 && call->in[1].type == EKE_F32;
    if (!floats || !is_contiguous_floats(out) || has_parameters_from(call, 0) ||
        out->extent[3] != 1 || out->extent[1] % CHANNELS || call->in[0].extent[0] > 8)
        return "anything but a convolution's input";
    return NULL;
}

DEFINE_OP(concat, decline, NULL, run);
