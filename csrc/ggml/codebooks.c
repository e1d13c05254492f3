/* The IQ types' codebooks, learned from the engine by having it decode one block for each entry.
 * matmul/types/codebooks.h has the form that they are kept in. */
#include <string.h>

#include "context.h"

enum { MOST_ENTRIES = 1024, MOST_SIZES = 8, BLOCK_VALUES = 256, MOST_BLOCK_BYTES = 128 };

/* The first index of a block has its low byte after the scale, and its high bits at `high_byte`. */
static const struct {
    const char *name;
    int type, entries, values, high_byte;
} books[] = {
    {"iq2_xxs", 16, 256, 8, 3}, {"iq2_xs", 17, 512, 8, 3}, {"iq2_s", 22, 1024, 8, 66},
    {"iq3_xxs", 18, 256, 4, 3}, {"iq3_s", 21, 512, 4, 66},
};

enum { BOOKS = sizeof books / sizeof *books };
static uint32_t ranks[BOOKS][MOST_ENTRIES];
static bool learned[BOOKS];

static bool learn(int book) {
    static float entries[MOST_ENTRIES][8];
    const host_type *type = host.get_type_traits(books[book].type);
    if (type->name != host.type_name(books[book].type) || strcmp(type->name, books[book].name) ||
        type->block != BLOCK_VALUES || type->block_bytes > MOST_BLOCK_BYTES)
        return false;
    float sizes[MOST_SIZES], values[BLOCK_VALUES];
    int size_count = 0;
    for (int entry = 0; entry < books[book].entries; entry++) {
        _Alignas(8) uint8_t block[MOST_BLOCK_BYTES] = {0x00, 0x3C /* 1 as f16 */, (uint8_t)entry};
        block[books[book].high_byte] = (uint8_t)(entry >> 8);
        type->to_float(block, values, BLOCK_VALUES);
        for (int i = 0; i < books[book].values; i++) {
            int known = 0;
            while (known < size_count && sizes[known] != values[i]) known++;
            if (known == MOST_SIZES) return false;
            sizes[known] = entries[entry][i] = values[i];
            size_count += known == size_count;
        }
    }
    for (int entry = 0; entry < books[book].entries; entry++)
        for (int i = 0; i < books[book].values; i++)
            for (int smaller = 0; smaller < size_count; smaller++)
                ranks[book][entry] += (uint32_t)(sizes[smaller] < entries[entry][i])
                                      << (8 * (i % 4) + 4 * (i / 4));
    return true;
}

void eke_learn_codebooks(void) {
    for (int book = 0; book < BOOKS; book++) learned[book] = learn(book);
}

eke_tensor eke_codebook(int64_t type) {
    for (int book = 0; book < BOOKS; book++)
        if (books[book].type == type && learned[book])
            return (eke_tensor){(char *)ranks[book], EKE_I32, {books[book].entries, 1, 1, 1}, {4}};
    return (eke_tensor){0};
}
