/* Reduce, softmax and its losses, and the norms. */
#include "compute/core/rounding.h"
#include "compute/cuda/kernels/kernel.h"
#include "compute/cuda/kernels/operand_range.h"
#include "compute/ops/nn/normalization.h"

/* Reduce works in rounds. Each cuts the lines into parts of at most this length, and a team folds
 * each part into one element of the next round's lines, until a line is a single part. */
enum { ROW_PART = 8192, COLUMN_PART = 1024 };

static void split(td_reduce_work *round) {
    round->part_length = round->inner == 1 ? ROW_PART : COLUMN_PART;
    round->parts = TD_MAX(1, td_divide_up(round->length, round->part_length));
}

typedef struct {
    td_reduce_work first_round; /* without its operands */
    int64_t divisor;            /* of the last round */
} reduce_state;

static td_status prepare_reduce(td_call *call, void *memory) {
    static const td_fold folds[] = {[TD_REDUCE_SUM] = TD_FOLD_SUM,
                                    [TD_REDUCE_MEAN] = TD_FOLD_SUM,
                                    [TD_REDUCE_MAX] = TD_FOLD_MAX,
                                    [TD_REDUCE_MIN] = TD_FOLD_MIN,
                                    [TD_REDUCE_PRODUCT] = TD_FOLD_PRODUCT};
    reduce_state *state = memory;
    td_reduction kind = td_reduction_of(call->attrs);
    td_lines lines = td_lines_of(&td_input(call, 0)->shape, (int)td_attr_int(call->attrs, "first"),
                                 (int)td_attr_int(call->attrs, "end"));
    state->first_round = (td_reduce_work){.fold = folds[kind],
                                          .outer = lines.outer,
                                          .length = lines.length,
                                          .inner = lines.inner,
                                          .divisor = -1};
    split(&state->first_round);
    state->divisor = kind == TD_REDUCE_MEAN ? lines.length : -1;
    return TD_OK;
}

static size_t partial_bytes(const td_reduce_work *round) {
    int64_t count = round->outer * round->parts * round->inner;
    return (size_t)td_round_up(count * (int64_t)sizeof(double), TD_ALIGNMENT);
}

static size_t reduce_workspace(td_call *call) {
    const reduce_state *state = call->state;
    size_t bytes = 0;
    for (td_reduce_work round = state->first_round; round.parts > 1; split(&round)) {
        bytes += partial_bytes(&round);
        round.length = round.parts;
    }
    return bytes;
}

static td_status run_reduce(td_call *call) {
    const reduce_state *state = call->state;
    td_reduce_work round = state->first_round;
    round.from = td_elements_of(td_input(call, 0));
    td_dtype dtype = td_dtype_in(round.from.dtype, TD_HALVES) ? TD_FLOAT32 : round.from.dtype;
    for (char *room = call->workspace; round.parts > 1; split(&round)) {
        round.to = (td_elements){room, dtype};
        TD_LAUNCH(call, td_launch_reduce, &round);
        room += partial_bytes(&round);
        round.from = round.to;
        round.length = round.parts;
    }
    round.to = td_elements_of(td_output(call, 0));
    round.divisor = state->divisor;
    TD_LAUNCH(call, td_launch_reduce, &round);
    return TD_OK;
}

static td_status each_row(td_call *call, td_row_formula formula) {
    td_lines rows = td_rows_of(&td_input(call, 0)->shape);
    td_softmax_work work = {formula, .output = td_elements_of(td_output(call, 0)),
                            .rows = rows.outer, .length = rows.length};
    for (size_t i = 0; i < call->input_count; i++)
        work.inputs[i] = td_elements_of(td_input(call, i));
    TD_LAUNCH(call, td_launch_softmax, &work);
    return TD_OK;
}

#define DEFINE_KERNEL(name, formula)                                                               \
    static td_status name(td_call *call) {                                                         \
        return each_row(call, formula);                                                            \
    }

DEFINE_KERNEL(softmax, TD_ROW_SOFTMAX)
DEFINE_KERNEL(log_softmax, TD_ROW_LOG_SOFTMAX)
DEFINE_KERNEL(softmax_gradient, TD_ROW_SOFTMAX_GRADIENT)
DEFINE_KERNEL(label_loss, TD_ROW_LABEL_LOSS)
DEFINE_KERNEL(cross_entropy, TD_ROW_CROSS_ENTROPY)
DEFINE_KERNEL(cross_entropy_gradient, TD_ROW_CROSS_ENTROPY_GRADIENT)

typedef struct {
    td_labels_work work; /* without its operands */
    td_integer_range labels;
} labels_state;

static td_status prepare_labels(td_call *call, void *memory) {
    labels_state *state = memory;
    state->work = (td_labels_work){.count = td_tensor_count(td_input(call, 0)),
                                   .classes = td_attr_int(call->attrs, "classes"),
                                   .ignored = td_attr_int(call->attrs, "ignore_index"),
                                   .ignores = td_attr_find(call->attrs, "ignore_index") != NULL};
    state->labels = td_range_from_producer(call, 0);
    return TD_OK;
}

static td_status check_labels(td_call *call) {
    const labels_state *state = call->state;
    td_integer_range range = td_range_of_input(call, 0, state->labels);
    td_labels_work work = state->work;
    work.labels = td_input(call, 0)->data;
    work.checked = td_output(call, 0)->data;
    work.errors = td_error_sink_unless(call, td_range_fits_axis(range, work.classes, false));
    TD_LAUNCH(call, td_launch_labels, &work);
    return TD_OK;
}

static td_status prepare_norm(td_call *call, void *state) {
    td_norm *norm = state;
    *norm = td_norm_of(call);
    return TD_OK;
}

static td_norm_work norm_work(td_call *call) {
    const td_norm *norm = call->state;
    return (td_norm_work){.y = td_elements_of(td_output(call, 0)),
                          .rows = norm->rows,
                          .length = norm->length,
                          .part_rows = td_norm_part_rows(norm->length),
                          .epsilon = norm->epsilon,
                          .centered = norm->centered};
}

static td_status normalize(td_call *call) {
    td_norm_work work = norm_work(call);
    work.x = td_elements_of(td_input(call, 0));
    work.scale = td_elements_of(td_input(call, 1));
    work.bias = td_elements_of(td_input(call, 2));
    TD_LAUNCH(call, td_launch_norm, &work);
    return TD_OK;
}

static size_t statistics_workspace(td_call *call) {
    const td_norm *norm = call->state;
    return 2 * (size_t)norm->rows * sizeof(double);
}

static td_status norm_gradient(td_call *call) {
    td_norm_work work = norm_work(call);
    work.dy = td_elements_of(td_input(call, 0));
    work.x = td_elements_of(td_input(call, 1));
    work.scale = td_elements_of(td_input(call, 2));
    work.scale_sums = td_elements_of(td_output(call, 1));
    work.bias_sums = td_elements_of(td_output(call, 2));
    work.statistics = call->workspace;
    TD_LAUNCH(call, td_launch_norm, &work);
    return TD_OK;
}

static const td_kernel kernels[] = {
    TD_CUDA_KERNEL("Reduce", TD_FLOATS | TD_ONLY(TD_INT64) | TD_ONLY(TD_UINT64), run_reduce,
                   .workspace = reduce_workspace, TD_PREPARE(prepare_reduce, reduce_state)),
    TD_CUDA_KERNEL("SoftmaxRows", TD_FLOATS, softmax),
    TD_CUDA_KERNEL("LogSoftmaxRows", TD_FLOATS, log_softmax),
    TD_CUDA_KERNEL("SoftmaxGradient", TD_FLOATS, softmax_gradient),
    TD_CUDA_KERNEL("LabelLoss", TD_FLOATS, label_loss),
    TD_CUDA_KERNEL("CrossEntropy", TD_FLOATS, cross_entropy),
    TD_CUDA_KERNEL("CrossEntropyGradient", TD_FLOATS, cross_entropy_gradient),
    TD_CUDA_KERNEL("CheckLabels", TD_ONLY(TD_INT64), check_labels,
                   TD_PREPARE(prepare_labels, labels_state)),
    TD_CUDA_KERNEL("LayerNorm", TD_FLOATS, normalize, TD_PREPARE(prepare_norm, td_norm)),
    TD_CUDA_KERNEL("RmsNorm", TD_FLOATS, normalize, TD_PREPARE(prepare_norm, td_norm)),
    TD_CUDA_KERNEL("LayerNormGradient", TD_FLOATS, norm_gradient, .workspace = statistics_workspace,
                   TD_PREPARE(prepare_norm, td_norm)),
    TD_CUDA_KERNEL("RmsNormGradient", TD_FLOATS, norm_gradient, .workspace = statistics_workspace,
                   TD_PREPARE(prepare_norm, td_norm)),
};
TD_REGISTER_CUDA_KERNELS(kernels);
