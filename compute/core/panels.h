/* The two panel formats of format.h, for the table in format.c. */
#pragma once

#include "compute/core/format.h"

size_t td_panels_bytes(td_format format, td_dtype dtype, const td_shape *shape);
TD_MUST_USE td_status td_panels_pack(td_job *job, td_format format, td_dtype dtype,
                                     const td_shape *shape, const void *plain, void *packed);
TD_MUST_USE td_status td_panels_unpack(td_job *job, td_format format, td_dtype dtype,
                                       const td_shape *shape, const void *packed, void *plain);
