/* The inner loops of the 8-bit product (compute/cpu/integer_gemm.h): rows of unsigned bytes times
 * signed weights in byte panels, into int32 sums that wrap. Every variant gives the same sums. */
#pragma once

#include "compute/core/byte_panels.h"
#include "compute/cpu/integer_isa.h"

/* Rows of A are padded with zeros to a multiple of this depth. */
#define TD_BYTE_ROW_UNIT 64

/* The most rows and columns in a block. Its sums are always this many columns apart. */
#define TD_BYTE_BLOCK_ROWS 48
#define TD_BYTE_BLOCK_COLUMNS 64

/* How far ahead in a panel to fetch, since weights seldom stay in the nearer caches. */
#define TD_BYTE_FETCH_AHEAD 2048

/* A copy of some rows of A, in scratch that has room for `block_rows` of them. */
typedef struct {
    uint8_t *data;
    int64_t count, depth, stride;
    bool are_small; /* as `arrange` found them */
} td_byte_rows;

typedef struct {
    int64_t block_rows;
    int64_t copies; /* how many times its own size a row needs, in `stride`, for `arrange` */

    /* Turns signed bytes into unsigned ones that are 128 more, or back. */
    void (*flip_signs)(const td_byte_rows *a);
    void (*sum_rows)(const td_byte_rows *a, int32_t *sums);

    /* Puts the rows in the form in which `multiply` reads them for any of these panels. */
    void (*arrange)(td_byte_rows *a, const td_byte_panels *b, int64_t first_panel,
                    int64_t panel_count);

    /* Calls of `multiply` with up to `rows` rows come between these two, on one thread. */
    void (*begin)(int64_t rows);
    void (*end)(int64_t rows);

    /* Multiplies arranged rows by `panel_count` panels, which make a block at most. It may write
     * the sums of all `block_rows`. */
    void (*multiply)(const td_byte_rows *a, const td_byte_panels *b, int64_t first_panel,
                     int64_t panel_count, int32_t *sums);
} td_byte_gemm_routines;
TD_DECLARE_INTEGER_ROUTINES(td_byte_gemm_routines, td_byte_gemm_loops);
