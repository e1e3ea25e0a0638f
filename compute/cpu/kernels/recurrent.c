/* The time loops of compute/ops/recurrent.h: each step is one product and one pass over its sums.
 */
#include "compute/core/kernel.h"
#include "compute/core/panels.h"
#include "compute/cpu/gemm.h"
#include "compute/cpu/vector/cells.h"

#include <string.h>

#define GATES_PER_TILE 16384
#define SMALL_STEP 500000 /* multiply-adds that are not worth sharing between threads */

/* Pointers are to the first step's rows, and `at` counts the rows before the step at hand. */
typedef struct {
    const td_cell_routines *routines;
    td_cell cell;
    int64_t steps, batch, size, width, at;
    const float *projected;
    float *recurrent; /* going forward, only of the step at hand */
    float *hidden, *cells;
    td_cell_gradients d;
} time_loop;

static float *data_of(const td_tensor *tensor) {
    return tensor ? tensor->data : NULL;
}

static float *row_of(const float *rows, int64_t row, int64_t length) {
    return rows ? (float *)rows + (row * length) : NULL;
}

static time_loop describe(td_call *call) {
    const td_tensor *projected = td_input(call, TD_PROJECTED);
    return (time_loop){.routines = td_cells(td_job_isa(call->job)),
                       .cell = (td_cell)td_attr_int(call->attrs, "gates"),
                       .steps = projected->shape.sizes[0],
                       .batch = projected->shape.sizes[1],
                       .size = td_input(call, TD_WEIGHTS)->shape.sizes[1],
                       .width = projected->shape.sizes[2],
                       .projected = projected->data};
}

static td_cell_step step_at(const time_loop *loop, int64_t row, int64_t recurrent_row) {
    return (td_cell_step){loop->cell,
                          loop->size,
                          row_of(loop->projected, row, loop->width),
                          row_of(loop->recurrent, recurrent_row, loop->width),
                          row_of(loop->hidden, row, loop->size),
                          row_of(loop->cells, row, loop->size)};
}

static td_status for_each_sequence(td_job *job, time_loop *loop, td_range_function *function) {
    return td_parallel_ranges(job, loop->batch, TD_MAX(1, GATES_PER_TILE / loop->width), function,
                              loop);
}

static td_status multiply(td_job *job, const td_gemm *gemm, int64_t step) {
    bool is_small = gemm->rows * gemm->columns <= SMALL_STEP / gemm->depth;
    if (!is_small || step % 32 == 0)
        TD_TRY(td_job_poll(job));
    if (!is_small)
        return td_gemm_run(job, gemm);
    td_gemm_run_block(td_job_isa(job),
                      &(td_gemm_block){gemm->rows, gemm->columns, gemm->depth, gemm->a,
                                       gemm->a_row_stride, 1, .b = gemm->b,
                                       .b_panel_stride = gemm->b_panel_stride, .c = gemm->c,
                                       .c_row_stride = gemm->c_row_stride,
                                       .accumulate = gemm->accumulate, .epilogue = gemm->epilogue});
    return TD_OK;
}

static size_t packed_bytes(td_call *call, td_layout layout) {
    return (size_t)td_panels_count(&td_input(call, TD_WEIGHTS)->shape, layout) * sizeof(float);
}

/* Every step reads the weights, so those that are not constant are packed first, into the start of
 * the workspace. */
static td_status use_weights(td_call *call, td_layout layout, td_gemm *gemm) {
    const td_tensor *weights = td_input(call, TD_WEIGHTS);
    td_tensor packed = {
        .dtype = TD_FLOAT32, .layout = layout, .shape = weights->shape, .data = call->workspace};
    gemm->b = weights->layout == layout ? weights->data : packed.data;
    gemm->b_panel_stride = gemm->depth * TD_PANEL_WIDTH;
    gemm->a_row_stride = gemm->depth;
    gemm->a_depth_stride = 1;
    gemm->c_row_stride = gemm->columns;
    return weights->layout == layout ? TD_OK : td_panels_convert(call->job, weights, &packed);
}

static void step_forward(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const time_loop *loop = context;
    for (int64_t sequence = first; sequence < end; sequence++) {
        int64_t row = loop->at + sequence, next = row + loop->batch;
        td_cell_step step = step_at(loop, row, sequence);
        loop->routines->forward(&step, row_of(loop->hidden, next, loop->size),
                                row_of(loop->cells, next, loop->size));
    }
}

static td_layout forward_layout(td_call *call, size_t input) {
    (void)call;
    return input == TD_WEIGHTS ? TD_PANELS_FIRST : TD_PLAIN;
}

static size_t forward_workspace(td_call *call) {
    time_loop loop = describe(call);
    return packed_bytes(call, TD_PANELS_FIRST) +
           ((size_t)(loop.batch * loop.width) * sizeof(float));
}

static td_status run_forward(td_call *call) {
    time_loop loop = describe(call);
    loop.recurrent = (float *)((char *)call->workspace + packed_bytes(call, TD_PANELS_FIRST));
    loop.hidden = data_of(td_output(call, 0));
    loop.cells = data_of(td_output(call, 1));
    for (size_t i = 0; i < (loop.cells ? 2 : 1); i++) {
        const td_tensor *first = td_input(call, TD_FIRST_HIDDEN + i);
        TD_TRY(td_parallel_copy(call->job, td_output(call, i)->data, first->data,
                                td_tensor_bytes(first)));
    }
    td_gemm gemm = {loop.batch, loop.width, loop.size, .c = loop.recurrent,
                    .epilogue.shift = td_input(call, TD_BIAS)->data};
    TD_TRY(use_weights(call, TD_PANELS_FIRST, &gemm));
    for (; loop.at < loop.steps * loop.batch; loop.at += loop.batch) {
        gemm.a = row_of(loop.hidden, loop.at, loop.size);
        TD_TRY(multiply(call->job, &gemm, loop.at / loop.batch));
        TD_TRY(for_each_sequence(call->job, &loop, step_forward));
    }
    return TD_OK;
}

static void step_backward(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const time_loop *loop = context;
    const td_cell_gradients *all = &loop->d;
    for (int64_t sequence = first; sequence < end; sequence++) {
        int64_t row = loop->at + sequence, next = row + loop->batch;
        td_cell_step step = step_at(loop, row, row);
        td_cell_gradients d = {
            row_of(all->given_hidden, next, loop->size), row_of(all->given_cell, next, loop->size),
            row_of(all->hidden, sequence, loop->size),   row_of(all->cell, sequence, loop->size),
            row_of(all->projected, row, loop->width),    row_of(all->recurrent, row, loop->width),
        };
        loop->routines->backward(&step, &d);
    }
}

static size_t backward_workspace(td_call *call) {
    return packed_bytes(call, TD_PANELS_LAST);
}

static td_status run_backward(td_call *call) {
    time_loop loop = describe(call);
    loop.recurrent = data_of(td_input(call, TD_RECURRENT));
    loop.hidden = data_of(td_input(call, TD_HIDDEN));
    loop.cells = data_of(td_input(call, TD_CELL));
    td_cell_gradients d = loop.d = (td_cell_gradients){
        data_of(td_input(call, TD_D_HIDDEN)),
        data_of(td_input(call, TD_D_CELL)),
        data_of(td_output(call, TD_D_FIRST_HIDDEN)),
        data_of(td_output(call, TD_D_FIRST_CELL)),
        data_of(td_output(call, TD_D_PROJECTED)),
        data_of(td_output(call, loop.cell == TD_GRU ? TD_D_RECURRENT : TD_D_PROJECTED)),
    };
    int64_t count = loop.batch * loop.size;
    memset(d.hidden, 0, (size_t)count * sizeof(float));
    memset(d.cell, 0, (size_t)count * sizeof(float));
    td_gemm gemm = {loop.batch, loop.size, loop.width, .c = d.hidden, .accumulate = true};
    TD_TRY(use_weights(call, TD_PANELS_LAST, &gemm));
    for (loop.at = (loop.steps - 1) * loop.batch; loop.at >= 0; loop.at -= loop.batch) {
        TD_TRY(for_each_sequence(call->job, &loop, step_backward));
        gemm.a = row_of(d.recurrent, loop.at, loop.width);
        TD_TRY(multiply(call->job, &gemm, loop.at / loop.batch));
    }
    for (int64_t i = 0; i < count; i++) {
        d.hidden[i] += d.given_hidden[i];
        d.cell[i] += d.given_cell ? d.given_cell[i] : 0;
    }
    return TD_OK;
}

/* Their reference is the unrolled layer. */
static const td_kernel kernels[] = {
    {"Recurrence", TD_ONLY(TD_FLOAT32), run_forward, .workspace = forward_workspace,
     .layout = forward_layout},
    {"RecurrenceGradient", TD_ONLY(TD_FLOAT32), run_backward, .workspace = backward_workspace},
};
TD_REGISTER_KERNELS(kernels);
