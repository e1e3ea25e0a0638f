/* What attention does to a block of scores between its products, for each instruction set. */
#pragma once

#include "compute/cpu/isa.h"

/* Some queries' scores for some keys. Each row has room up to a multiple of TD_MAX_LANES. */
typedef struct {
    float *scores;
    int64_t stride, rows, keys;

    /* See compute/ops/nn/attention.h. The masks start at the block's corner, and may be NULL; from
     * key to key they move by one element, or not at all. */
    float scale, fill;
    bool fill_where, fills_last;
    const float *mask;
    const uint8_t *choice;
    int64_t mask_stride, mask_step, choice_stride, choice_step;
    int64_t earliest, latest; /* of the keys that the first row sees; later rows see later ones */
} td_score_block;

/* A row's softmax over the keys so far. */
typedef struct {
    float greatest, sum;
} td_running_softmax;

/* At most this many rows go through `exponentiate` at once. */
#define TD_SCORE_ROWS 24

typedef struct {
    /* Turns the block's scores into weights that are not yet divided by their sum, updates each
     * row's `running`, and rescales to match the row of `width` sums that earlier blocks left in
     * `mixed`, unless that is NULL. */
    void (*exponentiate)(const td_score_block *block, td_running_softmax *running, float *mixed,
                         int64_t width);

    /* Where the keys in [first, end) that a row's masks let it see end; `first` if there is none.
     */
    int64_t (*end_of_visible)(const td_score_block *block, int64_t row, int64_t first, int64_t end);

    /* to = factor * from, for one row */
    void (*scale)(float *to, const float *from, float factor, int64_t count);

    /* Turns a row's scores into its weights, given its two statistics, and the weights' gradients,
     * in `slopes`, into those of the unscaled scores. `y` and `dy` are its `width` results. */
    void (*differentiate)(const td_score_block *block, int64_t row, const float *statistics,
                          float *slopes, const float *y, const float *dy, int64_t width);
} td_attention_routines;

TD_DECLARE_ROUTINES(td_attention_routines, td_attention_loops);
