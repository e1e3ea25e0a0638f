/* The activations of an epilogue, on vectors, for the files of this folder alone. */
#pragma once

#include "compute/cpu/vector/functions.h"
#include "compute/ops/common/epilogue.h"

TD_INLINE td_vec td_vec_clip(td_vec x, td_activation bounds) {
    return td_vec_min(td_vec_splat(bounds.high), td_vec_max(td_vec_splat(bounds.low), x));
}

/* `kind` is that of the activation, as a constant. */
TD_INLINE td_vec td_vec_activate(td_activation_kind kind, td_activation activation, td_vec x) {
    switch (kind) {
    case TD_ACTIVATE_NOTHING:
        break;
    case TD_ACTIVATE_CLIP:
        return td_vec_clip(x, activation);
    case TD_ACTIVATE_GELU:
        return td_vec_gelu(x);
    case TD_ACTIVATE_GELU_TANH:
        return td_vec_gelu_tanh(x);
    case TD_ACTIVATE_SIGMOID:
        return td_vec_sigmoid(x);
    case TD_ACTIVATE_TANH:
        return td_vec_tanh(x);
    case TD_ACTIVATE_SILU:
        return x * td_vec_sigmoid(x);
    case TD_ACTIVATE_HARD_SWISH:
        return x * td_vec_clip((x * (1.0F / 6)) + 0.5F, (td_activation){.high = 1});
    case TD_ACTIVATE_LEAKY_RELU:
        return td_vec_select(x < 0, x * activation.low, x);
    }
    return x;
}
