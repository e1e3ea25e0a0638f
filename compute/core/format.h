/* Formats: how a tensor's elements are ordered in memory, wherever that memory is.
 *
 * A kernel may ask for a constant operand, such as a weight, in a format that suits its inner loop.
 * The weight is then packed once, and every run reads it that way. Packing loses nothing, and a
 * packed tensor never reaches a kernel that did not ask for it: clients and checkpoints always see
 * the plain form. A new format is a name here and a row of the table in format.c. */
#pragma once

#include "compute/runtime/job.h"
#include "protocol/dtype.h"
#include "protocol/shape.h"

/* The panel formats see a tensor as a K x N matrix. They store it as ceil(N / TD_PANEL_WIDTH)
 * panels of K x TD_PANEL_WIDTH elements, the last one padded with zeros. The byte panels, for the
 * integer kernels, are described in byte_panels.h. */
typedef enum {
    TD_PLAIN,        /* row-major */
    TD_PANELS_LAST,  /* of a [K, N] tensor */
    TD_PANELS_FIRST, /* of an [N, C, spatial...] tensor; K runs over (spatial..., C), C fastest */
    TD_BYTE_PANELS_LAST,
    TD_BYTE_PANELS_FIRST,
    /* The same two, for float16, and for the elements that word_panels.h describes. */
    TD_HALF_PANELS_LAST,
    TD_HALF_PANELS_FIRST,
    TD_WORD_PANELS_LAST,
    TD_WORD_PANELS_FIRST,
    TD_WORD_PANELS_ROWS, /* of an [N, ...] tensor; K runs over the other axes in their order */
    /* No tensor has it. A kernel asks for it if it reads an operand as well in its present format
     * as in any that another reader may want. */
    TD_ANY_FORMAT,
} td_format;
#define TD_PANEL_WIDTH 16

/* Whether tensors of that dtype can be stored in the format. */
bool td_format_holds(td_format format, td_dtype dtype);

/* The size of a tensor's elements in the format, with any padding. */
size_t td_format_bytes(td_format format, td_dtype dtype, const td_shape *shape);

/* Copy between plain elements and those of another format, both in host memory. */
TD_MUST_USE td_status td_format_pack(td_job *job, td_format format, td_dtype dtype,
                                     const td_shape *shape, const void *plain, void *packed);
TD_MUST_USE td_status td_format_unpack(td_job *job, td_format format, td_dtype dtype,
                                       const td_shape *shape, const void *packed, void *plain);
