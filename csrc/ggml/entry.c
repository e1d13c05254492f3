/* What GGML_BACKEND_PATH loads. To ggml it is a backend without devices; hook.c does the rest. */
#include <stdlib.h>
#include <string.h>

#include "../attention/kernel.h"
#include "context.h"

eke_switches switches;

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *choose_isa(void) {
    const char *wanted = variable("EKE_FA_ISA");
    if (!wanted) return NULL;
    for (switches.isa = 0; eke_fa_isa_name(switches.isa); switches.isa++)
        if (!strcmp(eke_fa_isa_name(switches.isa), wanted)) return NULL;
    return "EKE_FA_ISA names an instruction set that this CPU or library lacks";
}

static const char *choose_split(void) {
    const char *wanted = variable("EKE_FA_HEAD_SPLIT");
    if (!wanted || !strcmp(wanted, "1") || !strcmp(wanted, "on")) return NULL;
    eke_fa_default_split = EKE_FA_NO_HEAD_SPLIT;
    return !strcmp(wanted, "0") || !strcmp(wanted, "off")
               ? NULL
               : "EKE_FA_HEAD_SPLIT is not 1, on, 0 or off";
}

static bool is_word(const char *text, size_t length, const char *word) {
    return strlen(word) == length && !strncmp(text, word, length);
}

/* Names between commas. "all" stands for every op, and a minus sign turns one off again. */
static const char *choose_ops(void) {
    const char *list = variable("EKE_OPS") ? variable("EKE_OPS") : "attention";
    for (size_t length; *list; list += length + (list[length] == ',')) {
        const bool on = *list != '-';
        length = strcspn(list += !on, ",");
        bool known = false;
        for (int op = 0; op < OP_COUNT; op++)
            if (is_word(list, length, eke_ops[op].name) || is_word(list, length, "all"))
                switches.on[op] = on, known = true;
        if (!known) return "EKE_OPS names an op that this library lacks";
    }
    return NULL;
}

static const char *choose_budget(void) {
    enum { MOST_MIB = 1 << 19 }; /* as KiB, it fits a long with room to spare */
    char *rest = "";
    const long mib = variable("EKE_COPY_MIB") ? strtol(variable("EKE_COPY_MIB"), &rest, 10) : 0;
    switches.copy_kib = (long)eke_min(eke_max(mib, 0), MOST_MIB) * 1024;
    return *rest || mib < 0 ? "EKE_COPY_MIB is not a whole number" : NULL;
}

static const char *name(void *self) { return (void)self, "EKE"; }
static size_t device_count(void *self) { return (void)self, 0; }

/* ggml's entry point, called again each time that an option loads backends. */
EKE_EXPORT void *ggml_backend_init(void) {
    static struct {
        int api_version;
        host_slot table[4];
        void *context;
    } registry = {.table = {(host_slot)name, (host_slot)device_count}};
    static const char *(*const steps[])(void) = {choose_isa, choose_split, choose_ops,
                                                 choose_budget, eke_host_inspect};
    if (registry.api_version) return &registry;
    switches.compare = variable("EKE_COMPARE"), switches.profile = variable("EKE_PROFILE");
    for (int op = 0; switches.compare && op < OP_COUNT; op++)
        if (*eke_ops[op].node) eke_say("offers", eke_ops[op].name);
    for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
        const char *refusal = steps[i]();
        if (refusal) return eke_say("refused", refusal), NULL;
    }
    if (variable("EKE_FA_CHECK")) {
        char outcome[200];
        const bool agrees = eke_check_attention(switches.isa, outcome, sizeof outcome);
        eke_say(agrees ? "checked" : "failed", outcome);
    }
    eke_learn_codebooks();
    eke_hook_devices();
    registry.api_version = host.api_version;
    eke_say("loaded", eke_fa_isa_name(switches.isa));
    return &registry;
}
