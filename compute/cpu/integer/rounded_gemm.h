/* The inner loops of compute/cpu/gemm.h for an A that is rounded to int8, for each instruction set.
 * B is unsigned codes in blocks whose size is a power of 2, at least 16, with whole zero points. */
#pragma once

#include "compute/cpu/gemm.h"
#include "compute/cpu/integer_isa.h"

typedef struct {
    /* Fills `gemm->rounded` from some rows of A. */
    void (*round_rows)(const td_gemm *gemm, int64_t first, int64_t end);

    /* The whole product but for its epilogue, with TD_GEMM_SCRATCH_BYTES of scratch. */
    void (*multiply)(const td_gemm *gemm, void *scratch);
} td_rounded_gemm_routines;

TD_DECLARE_INTEGER_ROUTINES(td_rounded_gemm_routines, td_rounded_gemm_loops);
