#include "compute/core/format.h"

#include "compute/core/byte_panels.h"
#include "compute/core/panels.h"

typedef struct {
    td_set dtypes;
    size_t (*bytes)(td_format format, td_dtype dtype, const td_shape *shape);
    td_status (*pack)(td_job *job, td_format format, td_dtype dtype, const td_shape *shape,
                      const void *plain, void *packed);
    td_status (*unpack)(td_job *job, td_format format, td_dtype dtype, const td_shape *shape,
                        const void *packed, void *plain);
} format_traits;

#define BYTES (TD_ONLY(TD_INT8) | TD_ONLY(TD_UINT8))

/* TD_PLAIN has no row: it holds any dtype, and is what the others are packed from. */
static const format_traits packed_formats[] = {
    [TD_PANELS_LAST] = {TD_ONLY(TD_FLOAT32), td_panels_bytes, td_panels_pack, td_panels_unpack},
    [TD_PANELS_FIRST] = {TD_ONLY(TD_FLOAT32), td_panels_bytes, td_panels_pack, td_panels_unpack},
    [TD_BYTE_PANELS_LAST] = {BYTES, td_byte_panels_bytes, td_byte_panels_pack,
                             td_byte_panels_unpack},
    [TD_BYTE_PANELS_FIRST] = {BYTES, td_byte_panels_bytes, td_byte_panels_pack,
                              td_byte_panels_unpack},
};

bool td_format_holds(td_format format, td_dtype dtype) {
    return format == TD_PLAIN || td_dtype_in(dtype, packed_formats[format].dtypes);
}

size_t td_format_bytes(td_format format, td_dtype dtype, const td_shape *shape) {
    if (format == TD_PLAIN)
        return td_shape_bytes(shape, dtype);
    return packed_formats[format].bytes(format, dtype, shape);
}

td_status td_format_pack(td_job *job, td_format format, td_dtype dtype, const td_shape *shape,
                         const void *plain, void *packed) {
    return packed_formats[format].pack(job, format, dtype, shape, plain, packed);
}

td_status td_format_unpack(td_job *job, td_format format, td_dtype dtype, const td_shape *shape,
                           const void *packed, void *plain) {
    return packed_formats[format].unpack(job, format, dtype, shape, packed, plain);
}
