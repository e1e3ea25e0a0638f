/* Softmax along rows, the losses that are built on it, and their gradients. */
#include "compute/core/kernel.h"
#include "compute/cpu/vector/row_reductions.h"

#include <inttypes.h>
#include <string.h>

typedef struct batch batch;
typedef void row_function(const batch *self, int64_t row);

struct batch {
    row_function *function;
    const td_row_routines *routines;
    int64_t length;
    const void *inputs[3];
    void *output;
};

#define INPUT_ROW(type, position) ((const type *)self->inputs[position] + (row * self->length))
#define OUTPUT_ROW(type) ((type *)self->output + (row * self->length))

static void run_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const batch *self = context;
    for (int64_t row = first; row < end; row++)
        self->function(self, row);
}

static td_status each_row(td_call *call, row_function *function) {
    td_lines rows = td_rows_of(&td_input(call, 0)->shape);
    batch self = {.function = function,
                  .routines = td_vector_rows(td_job_isa(call->job)),
                  .length = rows.length,
                  .output = td_output(call, 0)->data};
    for (size_t i = 0; i < call->input_count; i++)
        self.inputs[i] = td_input(call, i)->data;
    return td_parallel_ranges(call->job, rows.outer, td_row_grain(rows.length), run_range, &self);
}

static int64_t label_of(const batch *self, int64_t row) {
    return ((const int64_t *)self->inputs[1])[row];
}

static void softmax_tuned(const batch *self, int64_t row) {
    self->routines->softmax(OUTPUT_ROW(float), INPUT_ROW(float, 0), self->length, 1);
}

static void log_softmax_tuned(const batch *self, int64_t row) {
    self->routines->log_softmax(OUTPUT_ROW(float), INPUT_ROW(float, 0), self->length);
}

static void softmax_gradient_tuned(const batch *self, int64_t row) {
    self->routines->softmax_gradient(OUTPUT_ROW(float), INPUT_ROW(float, 0), INPUT_ROW(float, 1),
                                     self->length);
}

static void label_loss_tuned(const batch *self, int64_t row) {
    int64_t label = label_of(self, row);
    ((float *)self->output)[row] = label < 0 ? 0 : -INPUT_ROW(float, 0)[label];
}

static void cross_entropy_tuned(const batch *self, int64_t row) {
    int64_t label = label_of(self, row);
    ((float *)self->output)[row] =
        label < 0 ? 0 : self->routines->cross_entropy(INPUT_ROW(float, 0), self->length, label);
}

static void cross_entropy_gradient_tuned(const batch *self, int64_t row) {
    int64_t label = label_of(self, row);
    float *dx = OUTPUT_ROW(float), dy = ((const float *)self->inputs[2])[row];
    if (label < 0) {
        memset(dx, 0, (size_t)self->length * sizeof *dx);
        return;
    }
    self->routines->softmax(dx, INPUT_ROW(float, 0), self->length, dy);
    dx[label] -= dy;
}

/* The logarithm of a row's softmax is (x - top) - rest. */
typedef struct {
    double top, rest;
} normalizer;

static normalizer normalizer_of(const double *x, int64_t length) {
    double top = -INFINITY, sum = 0;
    for (int64_t i = 0; i < length; i++)
        top = fmax(top, x[i]);
    for (int64_t i = 0; i < length; i++)
        sum += exp(x[i] - top);
    return (normalizer){top, log(sum)};
}

static void log_softmax_reference(const batch *self, int64_t row) {
    const double *x = INPUT_ROW(double, 0);
    normalizer by = normalizer_of(x, self->length);
    for (int64_t i = 0; i < self->length; i++)
        OUTPUT_ROW(double)[i] = (x[i] - by.top) - by.rest;
}

static void softmax_reference(const batch *self, int64_t row) {
    log_softmax_reference(self, row);
    double *y = OUTPUT_ROW(double);
    for (int64_t i = 0; i < self->length; i++)
        y[i] = exp(y[i]);
}

static void softmax_gradient_reference(const batch *self, int64_t row) {
    const double *dy = INPUT_ROW(double, 0), *y = INPUT_ROW(double, 1);
    double expected = 0;
    for (int64_t i = 0; i < self->length; i++)
        expected += dy[i] * y[i];
    for (int64_t i = 0; i < self->length; i++)
        OUTPUT_ROW(double)[i] = (dy[i] - expected) * y[i];
}

static void label_loss_reference(const batch *self, int64_t row) {
    int64_t label = label_of(self, row);
    ((double *)self->output)[row] = label < 0 ? 0 : -INPUT_ROW(double, 0)[label];
}

static void cross_entropy_reference(const batch *self, int64_t row) {
    int64_t label = label_of(self, row);
    const double *x = INPUT_ROW(double, 0);
    normalizer by = normalizer_of(x, self->length);
    ((double *)self->output)[row] = label < 0 ? 0 : by.rest - (x[label] - by.top);
}

static void cross_entropy_gradient_reference(const batch *self, int64_t row) {
    int64_t label = label_of(self, row);
    double *dx = OUTPUT_ROW(double), dy = ((const double *)self->inputs[2])[row];
    softmax_reference(self, row);
    for (int64_t i = 0; i < self->length; i++)
        dx[i] = label < 0 ? 0 : (dx[i] - (i == label)) * dy;
}

/* Defines the `run` of both kernels of an op. The reference is the one that sees doubles. */
#define DEFINE_KERNEL(name)                                                                        \
    static td_status name(td_call *call) {                                                         \
        bool is_wide = td_input(call, 0)->dtype == TD_FLOAT64;                                     \
        return each_row(call, is_wide ? name##_reference : name##_tuned);                          \
    }
DEFINE_KERNEL(softmax)
DEFINE_KERNEL(log_softmax)
DEFINE_KERNEL(softmax_gradient)
DEFINE_KERNEL(label_loss)
DEFINE_KERNEL(cross_entropy)
DEFINE_KERNEL(cross_entropy_gradient)

typedef struct {
    int64_t classes;
    bool has_ignored;
    int64_t ignored; /* the label that becomes -1 */
} labels_state;

static td_status prepare_labels(td_call *call, void *memory) {
    labels_state *state = memory;
    const td_attr *ignored = td_attr_get(call->attrs, "ignore_index");
    state->classes = td_attr_int(call->attrs, "classes");
    state->has_ignored = ignored != NULL;
    state->ignored = ignored ? ignored->integer : 0;
    return TD_OK;
}

static td_status check_labels(td_call *call) {
    const labels_state *state = call->state;
    const td_tensor *labels = td_input(call, 0);
    int64_t classes = state->classes, count = td_tensor_count(labels);
    int64_t *checked = td_output(call, 0)->data;
    for (int64_t i = 0; i < count; i++) {
        int64_t label = ((const int64_t *)labels->data)[i];
        bool is_ignored = state->has_ignored && label == state->ignored;
        if (!is_ignored && (label < 0 || label >= classes))
            return TD_REFUSE(call, "label %" PRId64 " is out of range for %" PRId64 " classes",
                             label, classes);
        checked[i] = is_ignored ? -1 : label;
        if ((i + 1) % TD_MAX_ROW == 0)
            TD_TRY(td_job_poll(call->job));
    }
    return TD_OK;
}

static const td_kernel kernels[] = {
    TD_ROW_KERNELS("SoftmaxRows", softmax),
    TD_ROW_KERNELS("LogSoftmaxRows", log_softmax),
    TD_ROW_KERNELS("SoftmaxGradient", softmax_gradient),
    TD_ROW_KERNELS("LabelLoss", label_loss),
    TD_ROW_KERNELS("CrossEntropy", cross_entropy),
    TD_ROW_KERNELS("CrossEntropyGradient", cross_entropy_gradient),
    {"CheckLabels", TD_ONLY(TD_INT64), check_labels, TD_PREPARE(prepare_labels, labels_state)},
};
TD_REGISTER_KERNELS(kernels);
