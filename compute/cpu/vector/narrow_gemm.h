/* The inner loops of compute/cpu/gemm.h for a narrow B, for each instruction set. */
#pragma once

#include "compute/cpu/gemm.h"

typedef struct {
    /* Writes a part of B as float32 panels that are `depth * TD_PANEL_WIDTH` apart. */
    void (*widen)(float *panels, const td_narrow_part *b, int64_t depth, int64_t columns);

    /* The whole product but for its epilogue. It widens B in registers, once for each few rows, so
     * it suits no more rows than these. */
    void (*multiply)(const td_gemm *gemm);
    int most_rows_for_halves, most_rows_for_codes;
} td_narrow_gemm_routines;

TD_DECLARE_ROUTINES(td_narrow_gemm_routines, td_narrow_gemm_loops);
