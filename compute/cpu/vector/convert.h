/* Conversion between dtypes, in vectors where that is common. */
#pragma once

#include "compute/cpu/isa.h"
#include "protocol/dtype.h"

typedef struct {
    /* As td_convert, for buffers that do not overlap. */
    void (*convert)(void *to, td_dtype to_dtype, const void *from, td_dtype from_dtype,
                    size_t count);
} td_convert_routines;
TD_DECLARE_ROUTINES(td_convert_routines, td_vector_convert);
