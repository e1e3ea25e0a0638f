/* An epilogue on sums that are still in registers, for the files of this folder alone. */
#pragma once

#include "compute/cpu/vector/gemm32.h"
#include "compute/cpu/vector/vector.h"

#include <math.h>

/* The epilogue of one vector of columns, without its activation unless that is a clip. */
typedef struct {
    td_vec scale, shift, low, high;
} td_finish;

TD_INLINE td_vec td_vec_load_lanes(const float *from, int lanes) {
    return lanes == TD_LANES ? td_vec_load(from) : td_vec_load_part(from, lanes);
}

TD_INLINE void td_vec_store_lanes(float *to, td_vec v, int lanes) {
    if (lanes == TD_LANES)
        td_vec_store(to, v);
    else
        td_vec_store_part(to, v, lanes);
}

TD_INLINE td_finish td_finish_of(const td_epilogue *epilogue, int64_t column, int lanes) {
    bool clips = epilogue->activation.kind == TD_ACTIVATE_CLIP;
    return (td_finish){
        epilogue->scale ? td_vec_load_lanes(epilogue->scale + column, lanes) : td_vec_splat(1),
        epilogue->shift ? td_vec_load_lanes(epilogue->shift + column, lanes) : td_vec_zero(),
        td_vec_splat(clips ? epilogue->activation.low : -INFINITY),
        td_vec_splat(clips ? epilogue->activation.high : INFINITY)};
}

/* `residual` may be NULL. */
TD_INLINE void td_finish_store(const td_finish *finish, td_vec sum, float *y, const float *residual,
                               int64_t index, int lanes) {
    sum = td_vec_fma(sum, finish->scale, finish->shift);
    if (residual)
        sum += td_vec_load_lanes(residual + index, lanes);
    td_vec_store_lanes(y + index, td_vec_min(finish->high, td_vec_max(finish->low, sum)), lanes);
}

/* Applies what td_finish_store left out to a block of its results. */
TD_INLINE void td_finish_block(const td_epilogue *epilogue, float *y, int64_t stride, int64_t rows,
                               int64_t columns) {
    td_activation activation = epilogue->activation;
    if (activation.kind != TD_ACTIVATE_NOTHING && activation.kind != TD_ACTIVATE_CLIP)
        TD_VARIANT(td_gemm_loops)
            .apply_epilogue(&(td_epilogue){.activation = activation}, y, stride, rows, columns);
}
