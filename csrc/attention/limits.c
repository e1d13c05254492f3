/* Which problems the kernel takes. */
#include "kernel.h"

static const char *decline_cache(int64_t type, int64_t size) {
    if (type < 0 || type >= EKE_FA_OTHER) return "this cache type";
    if (size > MAX_HEAD_SIZE) return "a head size over 1024";
    if (eke_fa_layouts[type].quantised && size % BLOCK)
        return "a quantised head whose size is not a multiple of 32";
    return NULL;
}

const char *eke_fa_decline_reason(const eke_fa_problem *p) {
    if (p->n_seq < 1 || p->n_head < 1 || p->n_head_kv < 1 || p->n_token < 1 || p->n_cell < 1 ||
        p->dk < 1 || p->dv < 1)
        return "an empty dimension";
    if (p->n_head % p->n_head_kv) return "query heads that are not a multiple of the KV heads";
    if (p->q.type != EKE_FA_F32 || p->out.type != EKE_FA_F32 || p->mask.type != EKE_FA_F16)
        return "queries that are not f32 or a mask that is not f16";
    const char *reason = decline_cache(p->k.type, p->dk);
    return reason ? reason : decline_cache(p->v.type, p->dv);
}
