/* Presents one head's K or V rows in a tile in one of four formats. Nothing else in the vector code
 * knows the cache types. Rows are read where they lie if they can be, else from a copy. */
#ifndef EKE_READER_H
#define EKE_READER_H

#include <string.h>

#include "tile.h"

enum { PARTS = BLOCK / LANES }; /* vectors in a block */
enum format { AS_F32, AS_F16, AS_BF16, AS_LEVELS };

typedef struct {
    /* Block b of the tile's cell c is at base + offset[c] + b * step. */
    enum format format;
    const char *base;
    const int64_t *offset;
    int64_t step, blocks;
    float *scale, *shift; /* [blocks][TILE], for AS_LEVELS; shift is NULL where it is all 0 */
    bool integers;        /* whether products with these rows are taken as integers */

    const eke_fa_tensor *cache;
    const eke_fa_layout *layout;
    int64_t row_bytes;
    int64_t stored[TILE], copied[TILE]; /* offsets of the rows in the cache and in the copy */
    char *copy;                         /* or NULL */
    uint16_t *halves;                   /* [2][blocks][TILE]: scale and shift as stored */
} reader;

/* Takes room from scratch memory, which stays aligned for any vector. */
INLINE float *take(float **scratch, int64_t floats) {
    float *taken = *scratch;
    *scratch += eke_round_up(floats, MAX_LANES);
    return taken;
}

static void open_reader(reader *r, const eke_fa_problem *p, const eke_fa_tensor *cache,
                        int64_t size, float **scratch) {
    const eke_fa_layout *layout = r->layout = &eke_fa_layouts[cache->type];
    r->cache = cache;
    r->format = layout->quantised           ? AS_LEVELS
                : cache->type == EKE_FA_F32 ? AS_F32
                : cache->type == EKE_FA_F16 ? AS_F16
                                            : AS_BF16;
    r->integers = HAS_INTEGERS && p->integers && layout->quantised;
    r->blocks = eke_div_up(size, BLOCK);
    r->step = layout->levels ? BLOCK : layout->bytes;
    r->row_bytes = row_bytes(cache->type, size);
    r->scale = take(scratch, r->blocks * TILE);
    r->shift = layout->centre ? take(scratch, r->blocks * TILE) : NULL;
    r->halves = (uint16_t *)take(scratch, r->blocks * TILE);
    r->copy = NULL;
    r->offset = r->stored;
    if (!layout->levels && size % BLOCK == 0) return;

    const int64_t width = r->blocks * r->step;
    r->copy = (char *)take(scratch, TILE * width / (int64_t)sizeof(float));
    r->offset = r->copied;
    for (int c = 0; c < TILE; c++) r->copied[c] = c * width;
    if (size % BLOCK) memset(r->copy, 0, (size_t)(TILE * width));
}

INLINE void enter_tile(reader *r, const tile *t) {
    const int64_t stride = r->cache->row_stride;
    for (int c = 0, padded = t->padded; c < padded; c++) r->stored[c] = t->stored[c] * stride;
}

INLINE void read_blocks(const reader *r, const char *head, int cells, const bool nibbles,
                        const bool fifth_bit, const bool shifted) {
    const int64_t bytes = r->layout->bytes, blocks = r->blocks, *stored = r->stored;
    static const int8_t no_levels[16] = {0};
    const byte_table levels = load_table((const char *)(nibbles ? r->layout->levels : no_levels));
    for (int64_t b = 0; b < blocks; b++, head += bytes) {
        uint16_t *scale = r->halves + b * TILE, *shift = scale + blocks * TILE;
        char *copy = nibbles ? r->copy + b * BLOCK : NULL;
        for (int first = 0; first < cells; first += 4)
            EACH(i, 4) {
                const int c = first + i;
                const char *block = head + stored[c], *rest = block + (shifted ? 4 : 2);
                memcpy(scale + c, block, 2);
                if (shifted) memcpy(shift + c, block + 2, 2);
                if (nibbles)
                    unpack_levels(copy + c * blocks * BLOCK, levels, rest + (fifth_bit ? 4 : 0),
                                  fifth_bit, rest);
            }
    }
}

APART void read_quantised(const reader *r, const char *head, int cells) {
    const eke_fa_layout *layout = r->layout;
    if (!layout->levels)
        read_blocks(r, head, cells, false, false, false);
    else if (layout->fifth_bit)
        r->shift ? read_blocks(r, head, cells, true, true, true)
                 : read_blocks(r, head, cells, true, true, false);
    else
        r->shift ? read_blocks(r, head, cells, true, false, true)
                 : read_blocks(r, head, cells, true, false, false);

    const int64_t all = r->blocks * TILE;
    const char *halves = (const char *)r->halves;
    float *scales = r->scale, *shifts = r->shift;
    const vec centre = vec_all((float)layout->centre);
    for (int64_t block = 0; block < all; block += TILE)
        for (int64_t i = block; i < block + cells; i += LANES) {
            const vec scale = vec_load_f16(halves + 2 * i);
            vec_store(scales + i, scale);
            if (shifts)
                vec_store(shifts + i, vec_fma(scale, centre, vec_load_f16(halves + 2 * (all + i))));
        }
}

INLINE void read_head(reader *r, const eke_fa_job *job, int64_t head, const tile *t) {
    const char *rows = row_at(r->cache, job->seq, head, 0);
    r->base = r->copy ? r->copy : r->format == AS_LEVELS ? rows + 2 : rows;
    if (r->format == AS_LEVELS)
        read_quantised(r, rows, t->padded);
    else if (r->copy)
        for (int c = 0; c < t->padded; c++)
            memcpy(r->copy + r->copied[c], rows + r->stored[c], (size_t)r->row_bytes);
}

/* One vector of a block; of AS_LEVELS, without its scale and shift. */
INLINE vec load_part(const char *block, int part, const enum format format) {
    switch (format) {
    case AS_F32: return vec_load_f32(block + 4 * LANES * part);
    case AS_F16: return vec_load_f16(block + 2 * LANES * part);
    case AS_BF16: return vec_load_bf16(block + 2 * LANES * part);
    default: return vec_load_i8(block + LANES * part);
    }
}

#if HAS_INTEGERS
#define EITHER(integers, if_so, if_not) ((integers) ? (if_so) : (if_not))
#else
#define EITHER(integers, if_so, if_not) ((void)(integers), (if_not))
#endif

/* function(arguments, format), with the format as a constant. */
#define WITH_FORMAT(format, function, ...)                  \
    ((format) == AS_F16    ? function(__VA_ARGS__, AS_F16)  \
     : (format) == AS_BF16 ? function(__VA_ARGS__, AS_BF16) \
     : (format) == AS_F32  ? function(__VA_ARGS__, AS_F32)  \
                           : function(__VA_ARGS__, AS_LEVELS))

#endif
