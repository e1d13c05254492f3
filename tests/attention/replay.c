/* Runs problems from stdin on the library that it is given, where Python cannot: under an emulator
 * or a sanitizer. Every array gets an allocation of exactly its size. See targets.py. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "eke_attention.h"

#define FIND(name) ((__typeof__(&name))dlsym(library, #name))

static void receive(void *into, size_t bytes) {
    if (fread(into, 1, bytes, stdin) != bytes) exit(2);
}

int main(int count, char **words) {
    void *library = count == 2 ? dlopen(words[1], RTLD_NOW) : NULL;
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
    for (int i = 0; FIND(eke_fa_isa_name)(i); i++) printf("%s ", FIND(eke_fa_isa_name)(i));
    puts("");

    for (int32_t header[2]; !fflush(stdout) && fread(header, sizeof header, 1, stdin) == 1;) {
        eke_fa_problem p;
        receive(&p, sizeof p);
        enum { ARRAYS = 7 };
        void *arrays[ARRAYS];
        uint64_t bytes;
        for (int i = 0; i < ARRAYS; i++) {
            receive(&bytes, sizeof bytes);
            arrays[i] = bytes ? malloc(bytes) : NULL;
            if (bytes) receive(arrays[i], bytes);
        }
        p.q.data = arrays[0], p.k.data = arrays[1], p.v.data = arrays[2], p.mask.data = arrays[3];
        p.sinks = arrays[4], p.row_list = arrays[5], p.out.data = arrays[6];
        eke_fa_options options = {.isa = header[0], .threads = header[1]};
        const size_t room = FIND(eke_fa_workspace_bytes)(&p, options.threads);
        options.workspace = malloc(room);
        /* NaN as f16 and as f32, so that anything read before it is written shows. */
        for (size_t i = 0; i < room; i++) ((unsigned char *)options.workspace)[i] = 0xFF;
        FIND(eke_fa_run)(&p, &options);
        fwrite(p.out.data, 1, bytes, stdout);
        free(options.workspace);
        for (int i = 0; i < ARRAYS; i++) free(arrays[i]);
    }
}
