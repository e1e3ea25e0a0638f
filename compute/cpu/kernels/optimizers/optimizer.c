/* Applies gradients, in the commit of a step. A half parameter is updated in its float32 master
 * copy, and then rounded from that. */
#include "compute/core/kernel.h"
#include "compute/cpu/kernels/optimizers/update.h"

typedef struct {
    td_optimizer_step step;
    td_tensor *const *outputs;
    td_tiling tiles; /* of dense gradients */
    int64_t shares;  /* into which a table's rows are dealt, one for each tile; a power of 2 */
} update_work;

static void update_runs(const update_work *work, size_t parameter, const td_update_run *runs,
                        int64_t count, int64_t length) {
    const td_optimizer_step *step = &work->step;
    td_tensor *const *operands = work->outputs + (parameter * step->in.operands_each);
    void *states[TD_MAX_STATES];
    for (int i = 0; i < step->rule.states; i++)
        states[i] = operands[i]->data;
    td_update_runs(step, states, step->in.gradients[parameter]->data, runs, count, length);
    if (!step->in.settings.has_master)
        return;
    const td_tensor *half = operands[step->rule.states];
    for (const td_update_run *run = runs; run < runs + count; run++)
        step->converter->convert(td_element_at(half, run->state), half->dtype,
                                 td_element_at(operands[TD_WEIGHTS], run->state), TD_FLOAT32,
                                 (size_t)length);
}

/* Copies each weight and moment to its output, unless it is there already, to be updated there. */
static td_status begin_update(td_call *call, update_work *work) {
    for (size_t i = 0; i < call->output_count; i++) {
        const td_tensor *state = td_input(call, i);
        void *updated = td_output(call, i)->data;
        if (updated != state->data)
            TD_TRY(td_parallel_copy(call->job, updated, state->data, td_tensor_bytes(state)));
    }
    *work = (update_work){td_optimizer_step_of(call), call->outputs};
    return TD_OK;
}

static void update_tile(void *context, int64_t tile, void *scratch) {
    (void)scratch;
    const update_work *work = context;
    td_tile part = td_tile_at(&work->tiles, tile);
    update_runs(work, part.tensor, &(td_update_run){part.first, part.first}, 1, part.count);
}

static td_status update(td_call *call) {
    update_work work;
    TD_TRY(begin_update(call, &work));
    if (!work.step.is_due)
        return TD_OK;
    work.tiles = td_cut_into_tiles(call, work.step.in.gradients, work.step.in.parameter_count);
    return td_parallel(call->job, work.tiles.first_tiles[work.tiles.count], update_tile, &work);
}

/* A tile goes through all the ids in order, and applies those whose row is in its share of the
 * table. No two tiles write the same row, so ids may repeat. */
static void update_share(void *context, int64_t share, void *scratch) {
    (void)scratch;
    enum { BATCH = 1024, NEIGHBOURS = 16 };
    const update_work *work = context;
    const td_tensor *rows = work->step.in.gradients[0];
    const int64_t *ids = work->step.in.ids->data;
    int64_t width = td_row_width(rows), end = rows->shape.sizes[0];
    td_update_run runs[BATCH];
    for (int64_t row = 0; row < end && ids[row] >= 0;) {
        int64_t count = 0;
        for (; row < end && ids[row] >= 0 && count < BATCH; row++) {
            runs[count] = (td_update_run){ids[row] * width, row * width};
            count += ((ids[row] / NEIGHBOURS) & (work->shares - 1)) == share;
        }
        update_runs(work, 0, runs, count, width);
    }
}

static td_status update_rows(td_call *call) {
    enum { MOST_SHARES = 64 };
    update_work work;
    TD_TRY(begin_update(call, &work));
    if (!work.step.is_due)
        return TD_OK;
    /* Every share reads all the ids, so there are no more than the threads can use. */
    int64_t most = TD_MIN(TD_MIN(td_pool_threads(call->job->pool), MOST_SHARES),
                          td_tensor_count(work.step.in.gradients[0]) / TD_UPDATE_TILE_ELEMENTS);
    for (work.shares = 1; work.shares < most;)
        work.shares *= 2;
    return td_parallel(call->job, work.shares, update_share, &work);
}

static const td_kernel kernels[] = {
    {"OptimizerUpdate", TD_ONLY(TD_FLOAT64), update, TD_PREPARE_UPDATE,
     .workspace = td_tiling_workspace},
    {"OptimizerUpdateRows", TD_ONLY(TD_FLOAT64), update_rows, TD_PREPARE_UPDATE},
};
TD_REGISTER_KERNELS(kernels);
