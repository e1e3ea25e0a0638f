/* The checks that refuse a run, before its commit, for a value that is not finite: the loss and
 * the gradients, and the new values of variables that no optimizer writes. */
#include "compute/core/kernel.h"
#include "compute/cpu/kernels/optimizers/update.h"
#include "compute/graph/graph.h"

/* ---- Gradients ---- */

typedef struct {
    const td_optimizer_routines *loops;
    td_tiling tiles;
    double *sums; /* by tile */
} norm_work;

static void norm_tile(void *context, int64_t tile, void *scratch) {
    const norm_work *work = context;
    td_tile part = td_tile_at(&work->tiles, tile);
    const td_tensor *gradient = work->tiles.tensors[part.tensor];
    const void *data = td_element_at(gradient, part.first);
    double sum = NAN;
    if (gradient->dtype == TD_FLOAT32)
        sum = work->loops->sum_of_squares(data, part.count);
    /* The squares of finite float32 numbers may overflow too, but not in double. */
    if (!isfinite(sum)) {
        double *wide = scratch;
        td_convert(wide, TD_FLOAT64, data, gradient->dtype, (size_t)part.count);
        sum = 0;
        for (int64_t i = 0; i < part.count; i++)
            sum += wide[i] * wide[i];
    }
    work->sums[tile] = sum;
}

static size_t norm_workspace(td_call *call) {
    int64_t tiles = 0;
    for (size_t i = 1; i < call->input_count; i++)
        tiles += td_tile_count(td_input(call, i));
    return td_tiling_workspace(call) + ((size_t)tiles * sizeof(double));
}

static td_status gradient_norm(td_call *call) {
    double loss = td_tensor_double(td_input(call, 0), 0);
    if (!isfinite(loss))
        return TD_REFUSE(call, "the loss is not finite (%g), so the step was not taken", loss);
    norm_work work = {.loops = td_optimizer_loops(td_job_isa(call->job)),
                      .tiles =
                          td_cut_into_tiles(call, td_all_inputs(call) + 1, call->input_count - 1),
                      .sums = (void *)((char *)call->workspace + td_tiling_workspace(call))};
    const int64_t *first_tiles = work.tiles.first_tiles;
    TD_TRY(td_parallel(call->job, first_tiles[work.tiles.count], norm_tile, &work));
    double total = 0;
    for (size_t i = 0; i < work.tiles.count; i++) {
        for (int64_t tile = first_tiles[i]; tile < first_tiles[i + 1]; tile++)
            total += work.sums[tile];
        if (!isfinite(total))
            return TD_REFUSE(call, "the gradient of '%s' is not finite, so the step was not taken",
                             td_attr_strings(call->node->attrs, "names").items[i]);
    }
    *(double *)td_output(call, 0)->data = sqrt(total);
    return TD_OK;
}

/* ---- Old and new values ---- */

typedef struct {
    const td_job *job;
    td_tiling tiles; /* of the new values, which the old ones follow */
    atomic_size_t fault;
} comparison;

static void compare_tile(void *context, int64_t tile, void *scratch) {
    comparison *work = context;
    td_tile part = td_tile_at(&work->tiles, tile);
    const td_tensor *after = work->tiles.tensors[part.tensor];
    const td_tensor *before = work->tiles.tensors[work->tiles.count + part.tensor];
    bool is_alike = before->dtype == after->dtype && td_shape_equal(&before->shape, &after->shape);
    if (td_any_stops_being_finite(work->job, after->dtype,
                                  is_alike ? td_element_at(before, part.first) : NULL,
                                  td_element_at(after, part.first), part.count, scratch))
        td_note_fault(&work->fault, part.tensor);
}

static td_status check_finite(td_call *call) {
    size_t count = call->input_count / 2;
    comparison work = {.job = call->job,
                       .tiles = td_cut_into_tiles(call, td_all_inputs(call), count),
                       .fault = TD_NO_FAULT_FOUND};
    TD_TRY(td_parallel(call->job, work.tiles.first_tiles[count], compare_tile, &work));
    return work.fault == TD_NO_FAULT_FOUND
               ? TD_OK
               : td_refuse_new_value(call->error, call->node->attrs, work.fault);
}

static const td_kernel kernels[] = {
    {"GradientNorm", TD_ONLY(TD_FLOAT64), gradient_norm, .workspace = norm_workspace},
    {"CheckFinite", TD_ALL_DTYPES, check_finite, .workspace = td_tiling_workspace},
};
TD_REGISTER_KERNELS(kernels);
