#include "compute/core/format.h"

#include "compute/core/byte_panels.h"
#include "compute/core/panels.h"
#include "compute/core/rounding.h"
#include "compute/core/stacked_format.h"
#include "compute/core/word_panels.h"

typedef struct {
    td_set dtypes;
    size_t (*bytes)(td_format format, td_dtype dtype, const td_shape *shape);
    td_status (*pack)(td_job *job, td_format format, td_dtype dtype, const td_shape *shape,
                      const void *plain, void *packed);
    td_status (*unpack)(td_job *job, td_format format, td_dtype dtype, const td_shape *shape,
                        const void *packed, void *plain);
} format_traits;

#define BYTES (TD_ONLY(TD_INT8) | TD_ONLY(TD_UINT8))
#define IN_WORDS (TD_NIBBLES | BYTES | TD_ONLY(TD_BFLOAT16))
#define WORD_PANELS td_word_panels_bytes, td_word_panels_pack, td_word_panels_unpack

/* TD_PLAIN has no row: it holds any dtype, and is what the others are packed from. */
static const format_traits packed_formats[] = {
    [TD_PANELS_LAST] = {TD_ONLY(TD_FLOAT32), td_panels_bytes, td_panels_pack, td_panels_unpack},
    [TD_PANELS_FIRST] = {TD_ONLY(TD_FLOAT32), td_panels_bytes, td_panels_pack, td_panels_unpack},
    [TD_BYTE_PANELS_LAST] = {BYTES, td_byte_panels_bytes, td_byte_panels_pack,
                             td_byte_panels_unpack},
    [TD_BYTE_PANELS_FIRST] = {BYTES, td_byte_panels_bytes, td_byte_panels_pack,
                              td_byte_panels_unpack},
    [TD_HALF_PANELS_LAST] = {TD_ONLY(TD_FLOAT16), td_panels_bytes, td_panels_pack,
                             td_panels_unpack},
    [TD_HALF_PANELS_FIRST] = {TD_ONLY(TD_FLOAT16), td_panels_bytes, td_panels_pack,
                              td_panels_unpack},
    [TD_WORD_PANELS_LAST] = {IN_WORDS, WORD_PANELS},
    [TD_WORD_PANELS_FIRST] = {IN_WORDS, WORD_PANELS},
    [TD_WORD_PANELS_ROWS] = {IN_WORDS, WORD_PANELS},
};

static td_format unstacked(td_format format) {
    return (td_format)(format & ~TD_STACKED_FORMATS);
}

/* The parts of a tensor that are packed apart: its items, or else the whole. */
typedef struct {
    td_shape shape;
    size_t count, plain_bytes, packed_bytes;
} parts;

static parts parts_of(td_format format, td_dtype dtype, const td_shape *shape) {
    bool is_stacked = format & TD_STACKED_FORMATS;
    parts all = {is_stacked ? td_stacked_item_shape(shape) : *shape,
                 is_stacked ? (size_t)shape->sizes[0] : 1};
    all.plain_bytes = td_shape_bytes(&all.shape, dtype);
    all.packed_bytes =
        packed_formats[unstacked(format)].bytes(unstacked(format), dtype, &all.shape);
    if (is_stacked)
        all.packed_bytes = (size_t)td_round_up((int64_t)all.packed_bytes, TD_ALIGNMENT);
    return all;
}

bool td_format_holds(td_format format, td_dtype dtype) {
    return format == TD_PLAIN || td_dtype_in(dtype, packed_formats[unstacked(format)].dtypes);
}

size_t td_format_bytes(td_format format, td_dtype dtype, const td_shape *shape) {
    if (format == TD_PLAIN)
        return td_shape_bytes(shape, dtype);
    parts all = parts_of(format, dtype, shape);
    return all.count * all.packed_bytes;
}

td_status td_format_pack(td_job *job, td_format format, td_dtype dtype, const td_shape *shape,
                         const void *plain, void *packed) {
    parts all = parts_of(format, dtype, shape);
    format = unstacked(format);
    for (size_t i = 0; i < all.count; i++)
        TD_TRY(packed_formats[format].pack(job, format, dtype, &all.shape,
                                           (const char *)plain + (i * all.plain_bytes),
                                           (char *)packed + (i * all.packed_bytes)));
    return TD_OK;
}

td_status td_format_unpack(td_job *job, td_format format, td_dtype dtype, const td_shape *shape,
                           const void *packed, void *plain) {
    parts all = parts_of(format, dtype, shape);
    format = unstacked(format);
    for (size_t i = 0; i < all.count; i++)
        TD_TRY(packed_formats[format].unpack(job, format, dtype, &all.shape,
                                             (const char *)packed + (i * all.packed_bytes),
                                             (char *)plain + (i * all.plain_bytes)));
    return TD_OK;
}
