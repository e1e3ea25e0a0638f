/* What the kernels that apply an optimizer's update share with those that check it first. */
#pragma once

#include "compute/core/rounding.h"
#include "compute/cpu/vector/convert.h"
#include "compute/cpu/vector/optimizer.h"

#define TD_UPDATE_TILE_ELEMENTS ((int64_t)16384)

static inline void *td_element_at(const td_tensor *tensor, int64_t index) {
    return (char *)tensor->data + ((size_t)index * td_dtype_size(tensor->dtype));
}

static inline int64_t td_row_width(const td_tensor *rows) {
    return td_shape_product(&rows->shape, 1, rows->shape.rank);
}

/* A list of tensors, cut into tiles so that one parallel loop covers them all. */
typedef struct {
    td_tensor *const *tensors;
    size_t count;
    int64_t *first_tiles; /* of each tensor, and then the number of tiles */
} td_tiling;

typedef struct {
    size_t tensor;
    int64_t first, count;
} td_tile;

static inline int64_t td_tile_count(const td_tensor *tensor) {
    return td_divide_up(td_tensor_count(tensor), TD_UPDATE_TILE_ELEMENTS);
}

/* A tiling of some of a call's inputs takes this much from the start of its workspace. */
size_t td_tiling_workspace(td_call *call);
td_tiling td_cut_into_tiles(td_call *call, td_tensor *const *tensors, size_t count);
td_tile td_tile_at(const td_tiling *tiles, int64_t tile);

typedef struct {
    td_update_inputs in;
    td_update_rule rule;
    bool is_due; /* false for a micro-batch that only adds to the pending sums */
    const td_optimizer_routines *loops;
    const td_convert_routines *converter;
} td_optimizer_step;

/* The `prepare` of updates and of their checks. Its state is a td_update_settings. */
td_status td_prepare_update(td_call *call, void *state);
#define TD_PREPARE_UPDATE TD_PREPARE(td_prepare_update, td_update_settings)

/* The step that a run takes, from that state and the factors among its inputs. */
td_optimizer_step td_optimizer_step_of(td_call *call);

/* Updates `length` elements of each run, in order and in place. The states and the gradient are
 * all float32, or all float64. */
void td_update_runs(const td_optimizer_step *step, void *const *states, const void *gradient,
                    const td_update_run *runs, int64_t count, int64_t length);

#define TD_NO_FAULT_FOUND SIZE_MAX

/* Lowers `*first` to `input`, from any worker. Tiles run in any order, so this is how the fault
 * that is reported is always the first among the call's inputs. */
void td_note_fault(atomic_size_t *first, size_t input);

/* Whether an element is infinite or NaN in `after` and was not so in `before`, which may be NULL.
 * `count` is at most a tile, and `room` holds twice that many doubles. */
bool td_any_stops_being_finite(const td_job *job, td_dtype dtype, const void *before,
                               const void *after, int64_t count, double *room);
