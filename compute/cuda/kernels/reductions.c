/* Reduce, softmax and its losses, and the norms. */
#include "compute/core/rounding.h"
#include "compute/cuda/kernels/kernel.h"
#include "compute/ops/nn/normalization.h"

/* What one team folds in a round, of a row or of a column. */
enum { ROW_PART = 8192, COLUMN_PART = 1024 };

static void split(td_reduce_work *round) {
    round->part_length = round->inner == 1 ? ROW_PART : COLUMN_PART;
    round->parts = TD_MAX(1, td_divide_up(round->length, round->part_length));
}

static td_reduce_work first_round(td_call *call) {
    static const td_fold folds[] = {[TD_REDUCE_SUM] = TD_FOLD_SUM,
                                    [TD_REDUCE_MEAN] = TD_FOLD_SUM,
                                    [TD_REDUCE_MAX] = TD_FOLD_MAX,
                                    [TD_REDUCE_MIN] = TD_FOLD_MIN,
                                    [TD_REDUCE_PRODUCT] = TD_FOLD_PRODUCT};
    const td_tensor *x = td_input(call, 0);
    td_lines lines = td_lines_of(&x->shape, (int)td_attr_int(call->attrs, "first"),
                                 (int)td_attr_int(call->attrs, "end"));
    td_reduce_work round = {td_elements_of(x),    .fold = folds[td_reduction_of(call->attrs)],
                            .outer = lines.outer, .length = lines.length,
                            .inner = lines.inner, .divisor = -1};
    split(&round);
    return round;
}

static size_t partial_bytes(const td_reduce_work *round) {
    int64_t count = round->outer * round->parts * round->inner;
    return (size_t)td_round_up(count * (int64_t)sizeof(double), TD_ALIGNMENT);
}

static size_t reduce_workspace(td_call *call) {
    size_t bytes = 0;
    for (td_reduce_work round = first_round(call); round.parts > 1; split(&round)) {
        bytes += partial_bytes(&round);
        round.length = round.parts;
    }
    return bytes;
}

static td_status run_reduce(td_call *call) {
    td_reduce_work round = first_round(call);
    int64_t length = round.length;
    td_dtype dtype = td_dtype_in(round.from.dtype, TD_HALVES) ? TD_FLOAT32 : round.from.dtype;
    for (char *room = call->workspace; round.parts > 1; split(&round)) {
        round.to = (td_elements){room, dtype};
        TD_LAUNCH(call, td_launch_reduce, &round);
        room += partial_bytes(&round);
        round.from = round.to;
        round.length = round.parts;
    }
    round.to = td_elements_of(td_output(call, 0));
    round.divisor = td_reduction_of(call->attrs) == TD_REDUCE_MEAN ? length : -1;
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

static td_status check_labels(td_call *call) {
    td_labels_work work = {td_input(call, 0)->data,
                           td_output(call, 0)->data,
                           td_tensor_count(td_input(call, 0)),
                           td_attr_int(call->attrs, "classes"),
                           td_attr_int(call->attrs, "ignore_index"),
                           td_attr_find(call->attrs, "ignore_index") != NULL,
                           td_alarm_for(call)};
    TD_LAUNCH(call, td_launch_labels, &work);
    return TD_OK;
}

static td_norm_work norm_work(td_call *call) {
    td_norm norm = td_norm_of(call);
    return (td_norm_work){.y = td_elements_of(td_output(call, 0)),
                          .rows = norm.rows,
                          .length = norm.length,
                          .part_rows = td_norm_part_rows(norm.length),
                          .epsilon = norm.epsilon,
                          .centered = norm.centered};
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
    return 2 * (size_t)td_norm_of(call).rows * sizeof(double);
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
                   .workspace = reduce_workspace),
    TD_CUDA_KERNEL("SoftmaxRows", TD_FLOATS, softmax),
    TD_CUDA_KERNEL("LogSoftmaxRows", TD_FLOATS, log_softmax),
    TD_CUDA_KERNEL("SoftmaxGradient", TD_FLOATS, softmax_gradient),
    TD_CUDA_KERNEL("LabelLoss", TD_FLOATS, label_loss),
    TD_CUDA_KERNEL("CrossEntropy", TD_FLOATS, cross_entropy),
    TD_CUDA_KERNEL("CrossEntropyGradient", TD_FLOATS, cross_entropy_gradient),
    TD_CUDA_KERNEL("CheckLabels", TD_ONLY(TD_INT64), check_labels),
    TD_CUDA_KERNEL("LayerNorm", TD_FLOATS, normalize),
    TD_CUDA_KERNEL("RmsNorm", TD_FLOATS, normalize),
    TD_CUDA_KERNEL("LayerNormGradient", TD_FLOATS, norm_gradient,
                   .workspace = statistics_workspace),
    TD_CUDA_KERNEL("RmsNormGradient", TD_FLOATS, norm_gradient, .workspace = statistics_workspace),
};
TD_REGISTER_CUDA_KERNELS(kernels);
