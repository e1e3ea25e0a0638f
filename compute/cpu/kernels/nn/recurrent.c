/* Recurrence and its gradient, which train a layer (compute/ops/recurrent/recurrent.h). Each time
 * step is one product of the hidden states with the weights, and one pass of the cell's formulas
 * over its sums; the gradient does the two in the other order, from the last step to the first.
 *
 * If the weights fit in a core's own cache, each tile takes a few sequences through many steps.
 * Otherwise all the workers share each step. */
#include "compute/core/kernel.h"

#include "compute/core/rounding.h"
#include "compute/cpu/gemm.h"
#include "compute/cpu/vector/cells.h"

#include <string.h>

#define GATES_PER_TILE 16384
#define MOST_GROUPED 48 /* sequences in one tile */

/* In multiply-adds. */
#define CACHED_WEIGHTS 131072 /* of one sequence's step, if the weights fit a core's own cache */
#define WORK_PER_TILE 20000000

/* Pointers are to the first step's rows, and `at` counts the rows before the step at hand. */
typedef struct {
    td_cell cell;
    int64_t steps, batch, size, width, at;
    const float *projected;
    float *recurrent; /* going forward, only of the step at hand */
    float *hidden, *cells;
    td_cell_gradients gradients;

    td_isa isa;
    bool backward;
    td_gemm product;              /* its A is the first step's */
    td_range_function *run_cells; /* on some sequences of the step at hand */
    int64_t done, chunk;          /* steps so far, and how many the tiles run now */
} time_loop;

static float *data_of(const td_tensor *tensor) {
    return tensor ? tensor->data : NULL;
}

static float *row_of(const float *rows, int64_t row, int64_t length) {
    return rows ? (float *)rows + (row * length) : NULL;
}

static td_status prepare_cell(td_call *call, void *memory) {
    td_cell *cell = memory;
    *cell = (td_cell)td_attr_int(call->attrs, "gates");
    return TD_OK;
}

static time_loop describe(td_call *call) {
    const td_cell *cell = call->state;
    const td_tensor *projected = td_input(call, TD_PROJECTED);
    return (time_loop){.isa = td_job_isa(call->job),
                       .cell = *cell,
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

static void move_to(time_loop *loop, int64_t turn) {
    loop->at = (loop->backward ? loop->steps - 1 - turn : turn) * loop->batch;
}

static void run_group(void *context, int64_t first, int64_t end, void *scratch) {
    time_loop loop = *(time_loop *)context;
    const td_gemm *all = &loop.product;
    td_gemm_block block = {.rows = end - first,
                           .columns = all->columns,
                           .depth = all->depth,
                           .a_row_stride = all->depth,
                           .a_depth_stride = 1,
                           .b = all->b,
                           .b_panel_stride = all->b_panel_stride,
                           .c = row_of(all->c, first, all->columns),
                           .c_row_stride = all->columns,
                           .accumulate = all->accumulate,
                           .epilogue = all->epilogue};
    for (int64_t turn = loop.done; turn < loop.done + loop.chunk; turn++) {
        move_to(&loop, turn);
        block.a = row_of(all->a, loop.at + first, all->depth);
        if (loop.backward)
            loop.run_cells(&loop, first, end, scratch);
        td_gemm_run_block(loop.isa, &block);
        if (!loop.backward)
            loop.run_cells(&loop, first, end, scratch);
    }
}

/* Sequences are independent, so a thread takes some through many steps without meeting the rest. */
static td_status share_sequences(td_job *job, time_loop *loop) {
    int64_t group = td_even_part(
        loop->batch, TD_MIN(MOST_GROUPED, td_divide_up(loop->batch, td_pool_threads(job->pool))),
        1);
    int64_t longest = WORK_PER_TILE / group / TD_MAX(loop->width * loop->size, 4096);
    for (; loop->done < loop->steps; loop->done += loop->chunk) {
        loop->chunk = TD_MIN(longest, loop->steps - loop->done);
        TD_TRY(td_job_poll(job));
        TD_TRY(td_parallel_ranges(job, loop->batch, group, run_group, loop));
    }
    return TD_OK;
}

/* The weights do not fit in one core's cache, so each thread keeps to its own part of them. */
static td_status share_steps(td_job *job, time_loop *loop) {
    int64_t grain = GATES_PER_TILE / loop->width;
    for (; loop->done < loop->steps; loop->done++) {
        move_to(loop, loop->done);
        td_gemm product = loop->product;
        product.a = row_of(product.a, loop->at, product.depth);
        TD_TRY(td_job_poll(job));
        if (loop->backward)
            TD_TRY(td_parallel_ranges(job, loop->batch, grain, loop->run_cells, loop));
        TD_TRY(td_gemm_run(job, &product));
        if (!loop->backward)
            TD_TRY(td_parallel_ranges(job, loop->batch, grain, loop->run_cells, loop));
    }
    return TD_OK;
}

static size_t packed_bytes(td_call *call, td_format format) {
    return td_format_bytes(format, TD_FLOAT32, &td_input(call, TD_WEIGHTS)->shape);
}

/* Every step reads the weights, so those that are not constant are packed first, into the start of
 * the workspace. */
static td_status run_steps(td_call *call, td_format format, time_loop *loop) {
    const td_tensor *weights = td_input(call, TD_WEIGHTS);
    if (weights->format != format)
        TD_TRY(td_format_pack(call->job, format, weights->dtype, &weights->shape, weights->data,
                              call->workspace));
    td_gemm *product = &loop->product;
    product->b = weights->format == format ? weights->data : call->workspace;
    product->b_panel_stride = product->depth * TD_PANEL_WIDTH;
    product->a_row_stride = product->depth;
    product->a_depth_stride = 1;
    product->c_row_stride = product->columns;
    return loop->width * loop->size <= CACHED_WEIGHTS ? share_sequences(call->job, loop)
                                                      : share_steps(call->job, loop);
}

static void step_forward(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const time_loop *loop = context;
    const td_cell_rule rule = {.cell = loop->cell, .functions = {{TD_CELL_TANH}}, .is_plain = true};
    for (int64_t sequence = first; sequence < end; sequence++) {
        int64_t row = loop->at + sequence, next = row + loop->batch;
        td_cell_step step = step_at(loop, row, sequence);
        td_cell_units units = {.count = loop->size,
                               .size = loop->size,
                               .projected = step.projected,
                               .hidden_before = step.hidden_before,
                               .cell_before = step.cell_before,
                               .hidden = row_of(loop->hidden, next, loop->size),
                               .cell = row_of(loop->cells, next, loop->size)};
        for (int64_t gate = 0; gate < loop->cell; gate++)
            units.recurrent[gate] = step.recurrent + (gate * loop->size);
        td_cells(loop->isa)->forward(&rule, &units);
    }
}

static td_format forward_format(td_call *call, size_t input) {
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
    loop.product = (td_gemm){.rows = loop.batch,
                             .columns = loop.width,
                             .depth = loop.size,
                             .a = loop.hidden,
                             .c = loop.recurrent,
                             .epilogue.shift = td_input(call, TD_BIAS)->data};
    loop.run_cells = step_forward;
    return run_steps(call, TD_PANELS_FIRST, &loop);
}

static void step_backward(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const time_loop *loop = context;
    const td_cell_gradients *all = &loop->gradients;
    for (int64_t sequence = first; sequence < end; sequence++) {
        int64_t row = loop->at + sequence, next = row + loop->batch;
        td_cell_step step = step_at(loop, row, row);
        td_cell_gradients d = {
            row_of(all->given_hidden, next, loop->size), row_of(all->given_cell, next, loop->size),
            row_of(all->hidden, sequence, loop->size),   row_of(all->cell, sequence, loop->size),
            row_of(all->projected, row, loop->width),    row_of(all->recurrent, row, loop->width),
        };
        td_cells(loop->isa)->backward(&step, &d);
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
    td_cell_gradients d = {
        td_input(call, TD_D_HIDDEN)->data,
        data_of(td_input(call, TD_D_CELL)),
        td_output(call, TD_D_FIRST_HIDDEN)->data,
        td_output(call, TD_D_FIRST_CELL)->data,
        td_output(call, TD_D_PROJECTED)->data,
        data_of(td_output(call, loop.cell == TD_GRU ? TD_D_RECURRENT : TD_D_PROJECTED)),
    };
    loop.gradients = d;
    int64_t count = loop.batch * loop.size;
    memset(d.hidden, 0, (size_t)count * sizeof(float));
    memset(d.cell, 0, (size_t)count * sizeof(float));
    loop.product = (td_gemm){.rows = loop.batch,
                             .columns = loop.size,
                             .depth = loop.width,
                             .a = d.recurrent,
                             .c = d.hidden,
                             .accumulate = true};
    loop.run_cells = step_backward;
    loop.backward = true;
    TD_TRY(run_steps(call, TD_PANELS_LAST, &loop));
    for (int64_t i = 0; i < count; i++) {
        d.hidden[i] += d.given_hidden[i];
        d.cell[i] += d.given_cell ? d.given_cell[i] : 0;
    }
    return TD_OK;
}

/* Their reference is the unrolled layer. */
static const td_kernel kernels[] = {
    {"Recurrence", TD_ONLY(TD_FLOAT32), run_forward, .format = forward_format,
     TD_PREPARE(prepare_cell, td_cell), .workspace = forward_workspace},
    {"RecurrenceGradient", TD_ONLY(TD_FLOAT32), run_backward, TD_PREPARE(prepare_cell, td_cell),
     .workspace = backward_workspace},
};
TD_REGISTER_KERNELS(kernels);
