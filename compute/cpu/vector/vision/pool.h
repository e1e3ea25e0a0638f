/* Pools on channels-last float32 images. Each routine handles output pixels [first, end). */
#pragma once

#include "compute/cpu/isa.h"
#include "compute/ops/vision/window.h"

typedef struct {
    td_window window;
    int64_t channels;
    td_divisor divisor;
    const void *x, *y_gradient; /* whichever the op has */
    void *result, *winners;
    /* Some pixels are in two windows or in none, so the input's gradient is cleared and then added
     * to, rather than just stored. */
    bool adds;
} td_pooling;

typedef void td_pool_routine(const td_pooling *pooling, int64_t first, int64_t end);

/* Writes those pixels of the input's gradient that are `owned`, counted over the batch. */
typedef void td_unpool_routine(const td_pooling *pooling, int64_t first, int64_t end,
                               td_interval owned);

typedef struct {
    td_pool_routine *max, *mean;
    td_unpool_routine *max_gradient, *mean_gradient;
    td_pool_routine *winners;
    td_unpool_routine *winners_gradient;
} td_pooling_routines;
TD_DECLARE_ROUTINES(td_pooling_routines, td_poolings);
