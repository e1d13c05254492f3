/* Runs calls from stdin on the library that it is given, where Python cannot: under an emulator
 * or a sanitizer. Every array gets an allocation of exactly its size. See targets.py. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "attention/eke_attention.h"

#define FIND(name) ((__typeof__(&name))dlsym(library, #name))

enum { MOST_ARRAYS = EKE_INPUTS + EKE_OUTPUTS };

static void *library, *arrays[MOST_ARRAYS];
static uint64_t sizes[MOST_ARRAYS];

static void receive(void *into, size_t bytes) {
    if (fread(into, 1, bytes, stdin) != bytes) exit(2);
}

static void receive_arrays(int count) {
    for (int i = 0; i < count; i++) {
        free(arrays[i]);
        receive(&sizes[i], sizeof *sizes);
        arrays[i] = sizes[i] ? malloc(sizes[i]) : NULL;
        if (sizes[i]) receive(arrays[i], sizes[i]);
    }
}

static void send_array(int i) {
    if (sizes[i]) fwrite(arrays[i], 1, sizes[i], stdout);
}

/* NaN as f16 and as f32, so that anything read before it is written shows. */
static void *poisoned(size_t bytes) { return bytes ? memset(malloc(bytes), 0xFF, bytes) : NULL; }

static void attend(eke_team *team) {
    eke_fa_problem p;
    receive(&p, sizeof p);
    receive_arrays(7);
    p.q.data = arrays[0], p.k.data = arrays[1], p.v.data = arrays[2], p.mask.data = arrays[3];
    p.sinks = arrays[4], p.row_list = arrays[5], p.out.data = arrays[6];
    team->scratch = poisoned(FIND(eke_fa_workspace_bytes)(&p, team->threads));
    FIND(eke_fa_run)(&p, &(eke_fa_options){*team, NULL});
    send_array(6);
}

static void run(int op, eke_team *team) {
    eke_call call;
    receive(&call, sizeof call);
    receive_arrays(MOST_ARRAYS);
    for (int i = 0; i < EKE_INPUTS; i++) call.in[i].data = arrays[i];
    for (int i = 0; i < EKE_OUTPUTS; i++) call.out[i].data = arrays[EKE_INPUTS + i];
    const char *reason = FIND(eke_decline_reason)(op, team->isa, &call);
    if (reason) fprintf(stderr, "declined %s\n", reason), exit(3);
    team->scratch = poisoned(FIND(eke_scratch_bytes)(op, &call, team));
    FIND(eke_run)(op, &call, team);
    for (int i = 0; i < EKE_OUTPUTS; i++) send_array(EKE_INPUTS + i);
}

int main(int count, char **words) {
    library = count == 2 ? dlopen(words[1], RTLD_NOW) : NULL;
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
    for (int i = 0; FIND(eke_fa_isa_name)(i); i++) printf("%s ", FIND(eke_fa_isa_name)(i));
    puts("");

    for (int32_t header[3]; !fflush(stdout) && fread(header, sizeof header, 1, stdin) == 1;) {
        eke_team team = {.isa = header[1], .threads = header[2]};
        header[0] < 0 ? attend(&team) : run(header[0], &team);
        free(team.scratch);
    }
}
