/* The convolutions as their formulas, one result at a time. */
#include "compute/cpu/kernels/vision/direct_conv.h"

enum { PRODUCTS_PER_TILE = 1 << 17 };

typedef struct formula formula;
struct formula {
    td_conv conv;
    double (*sum)(const formula *, int64_t index);
    const double *x, *y, *filter; /* x and y are the window's input and output; one is NULL */
    const double *scale, *shift, *residual;
    td_activation activation;
    int64_t channels; /* of the result */
    double *result;
};

static double convolved(const formula *f, int64_t index) {
    const td_conv *conv = &f->conv;
    int64_t taps = td_window_taps(&conv->window), output = index % f->channels;
    int64_t x_channels = conv->groups * conv->inputs;
    td_pixel pixel = td_pixel_at(&conv->window, index / f->channels);
    td_footprint footprint = td_window_footprint(&conv->window, pixel.at);
    int64_t image = pixel.image * td_window_inputs(&conv->window);
    double sum = 0;
    if (conv->inputs == 0)
        return sum;
    TD_FOR_EACH_TAP (tap, &footprint) {
        const double *x =
            f->x + ((image + tap.pixel) * x_channels) + (output / conv->outputs * conv->inputs);
        const double *filter = f->filter + (output * conv->inputs * taps) +
                               td_tap_index(&conv->window, &footprint, &tap);
        for (int64_t input = 0; input < conv->inputs; input++)
            sum += x[input] * filter[input * taps];
    }
    return sum;
}

/* The output pixel of the batch whose tap reads that input pixel, or -1. */
static int64_t reader_of(const td_window *window, int64_t pixel, int64_t tap) {
    int64_t reader = 0, outputs = 1;
    for (int i = TD_WINDOW_AXES - 1; i >= 0; i--) {
        const td_window_axis *axis = &window->axes[i];
        int64_t distance =
            (pixel % axis->input) + axis->before - (tap % axis->kernel * axis->dilation);
        if (distance < 0 || distance % axis->stride != 0 || distance / axis->stride >= axis->output)
            return -1;
        reader += distance / axis->stride * outputs;
        outputs *= axis->output;
        pixel /= axis->input;
        tap /= axis->kernel;
    }
    return (pixel * outputs) + reader;
}

/* The input pixel of the batch that an output pixel's tap reads, or -1. */
static int64_t read_by(const td_window *window, int64_t pixel, int64_t tap) {
    int64_t read = 0, inputs = 1;
    for (int i = TD_WINDOW_AXES - 1; i >= 0; i--) {
        const td_window_axis *axis = &window->axes[i];
        int64_t at =
            td_window_start(axis, pixel % axis->output) + (tap % axis->kernel * axis->dilation);
        if (at < 0 || at >= axis->input)
            return -1;
        read += at * inputs;
        inputs *= axis->input;
        pixel /= axis->output;
        tap /= axis->kernel;
    }
    return (pixel * inputs) + read;
}

static double spread(const formula *f, int64_t index) {
    const td_conv *conv = &f->conv;
    int64_t taps = td_window_taps(&conv->window), input = index % conv->inputs;
    int64_t first = index % f->channels / conv->inputs * conv->outputs;
    double sum = 0;
    for (int64_t tap = 0; tap < taps && conv->outputs > 0; tap++) {
        int64_t reader = reader_of(&conv->window, index / f->channels, tap);
        for (int64_t output = first; reader >= 0 && output < first + conv->outputs; output++)
            sum += f->y[(reader * conv->groups * conv->outputs) + output] *
                   f->filter[(((output * conv->inputs) + input) * taps) + tap];
    }
    return sum;
}

static double correlated(const formula *f, int64_t index) {
    const td_conv *conv = &f->conv;
    int64_t taps = td_window_taps(&conv->window), output = index / taps / conv->inputs;
    int64_t input = (output / conv->outputs * conv->inputs) + (index / taps % conv->inputs);
    int64_t pixels = conv->batch * td_window_outputs(&conv->window);
    double sum = 0;
    for (int64_t pixel = 0; pixel < pixels; pixel++) {
        int64_t read = read_by(&conv->window, pixel, index % taps);
        if (read >= 0)
            sum += f->x[(read * conv->groups * conv->inputs) + input] *
                   f->y[(pixel * conv->groups * conv->outputs) + output];
    }
    return sum;
}

static void evaluate_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const formula *f = context;
    for (int64_t i = first; i < end; i++) {
        double sum = f->sum(f, i);
        sum *= f->scale ? f->scale[i % f->channels] : 1;
        sum += f->shift ? f->shift[i % f->channels] : 0;
        sum += f->residual ? f->residual[i] : 0;
        f->result[i] = td_activate(f->activation, sum);
    }
}

static td_status evaluate(td_call *call, formula *f, int64_t products) {
    td_tensor *result = td_output(call, 0);
    f->result = result->data;
    f->channels = td_channel_count(&result->shape);
    return td_parallel_ranges(call->job, td_tensor_count(result),
                              1 + (PRODUCTS_PER_TILE / (products + 16)), evaluate_range, f);
}

static formula with_filter(td_call *call) {
    const td_conv_state *state = call->state;
    return (formula){.conv = state->conv,
                     .filter = td_input_data(call, TD_CONV_FILTER),
                     .scale = td_input_data(call, TD_CONV_SCALE),
                     .shift = td_input_data(call, TD_CONV_SHIFT),
                     .residual = td_input_data(call, TD_CONV_RESIDUAL),
                     .activation = state->activation};
}

static td_status convolve(td_call *call) {
    formula f = with_filter(call);
    f.sum = convolved;
    f.x = td_input_data(call, TD_CONV_X);
    return evaluate(call, &f, td_window_taps(&f.conv.window) * f.conv.inputs);
}

static td_status convolve_transposed(td_call *call) {
    formula f = with_filter(call);
    f.sum = spread;
    f.y = td_input_data(call, TD_CONV_X);
    return evaluate(call, &f, td_window_taps(&f.conv.window) * (f.conv.outputs + 16));
}

static td_status prepare_filter_gradient(td_call *call, void *memory) {
    td_conv *conv = memory;
    *conv = td_conv_of(call->attrs, &td_input(call, 0)->shape, &td_output(call, 0)->shape);
    return TD_OK;
}

static td_status filter_gradient(td_call *call) {
    const td_conv *conv = call->state;
    formula f = {
        .conv = *conv, .sum = correlated, .x = td_input_data(call, 0), .y = td_input_data(call, 1)};
    return evaluate(call, &f, 16 * f.conv.batch * td_window_outputs(&f.conv.window));
}

static const td_kernel kernels[] = {
    {"Convolve", TD_FLOATS, convolve, TD_REFERENCE, .computes_in = TD_FLOAT64, TD_PREPARE_CONV},
    {"ConvolveTransposed", TD_FLOATS, convolve_transposed, TD_REFERENCE, .computes_in = TD_FLOAT64,
     TD_PREPARE_CONV},
    {"ConvolveFilterGradient", TD_FLOATS, filter_gradient, TD_REFERENCE, .computes_in = TD_FLOAT64,
     TD_PREPARE(prepare_filter_gradient, td_conv)},
};
TD_REGISTER_KERNELS(kernels);
