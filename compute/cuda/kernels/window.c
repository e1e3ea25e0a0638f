/* Convolutions and pools.
 *
 * A convolution is a product with patches (im2col): [output pixels, groups, taps, input channels].
 * Channels come last there as in the images, so the filter is reordered to match. Patches are made
 * for some images at a time. A depthwise convolution has a kernel of its own instead.
 *
 * The workspace holds the reordered filter, then the patches, then the product's own workspace. */
#include "compute/cuda/kernels/kernel.h"
#include "compute/ops/math/product.h"
#include "compute/ops/vision/conv.h"

#define MOST_PATCH_BYTES ((int64_t)256 << 20) /* unless one image needs more */

typedef enum { FORWARD, TRANSPOSED, FILTER_GRADIENT } direction;

/* The window's input, the filter, and the window's output. Each direction has a different one of
 * the three as its result. */
enum { X, FILTER, Y, TENSORS };

typedef struct {
    direction direction;
    td_conv conv;
    bool is_empty;       /* the result is sums of no terms */
    bool is_depthwise;   /* it needs no product */
    int64_t images;      /* at a time */
    size_t patch_bytes;  /* 0 if `x` is its own patches */
    size_t filter_bytes; /* of its reordered copy; 0 if it needs none */
    td_chain_work epilogue;
} convolution;

/* Which of the three tensors the op's first input, second input and output are. */
static const int ROLES[][TENSORS] = {
    [FORWARD] = {X, FILTER, Y}, [TRANSPOSED] = {Y, FILTER, X}, [FILTER_GRADIENT] = {X, Y, FILTER}};

static td_epilogue_operands epilogue_operands(td_call *call) {
    return (td_epilogue_operands){.scale = td_input(call, TD_CONV_SCALE),
                                  .shift = td_input(call, TD_CONV_SHIFT),
                                  .residual = td_input(call, TD_CONV_RESIDUAL)};
}

static void size_patches(convolution *state, td_dtype dtype) {
    const td_conv *conv = &state->conv;
    double image_bytes = (double)td_window_outputs(&conv->window) *
                         (double)(conv->groups * conv->inputs * td_window_taps(&conv->window)) *
                         (double)td_dtype_size(dtype);
    double fitting = (double)MOST_PATCH_BYTES / image_bytes;
    state->images = (int64_t)TD_MAX(1, TD_MIN((double)conv->batch, fitting));
    double bytes = TD_MIN(image_bytes * (double)state->images, (double)TD_MAX_WORKSPACE);
    state->patch_bytes = (size_t)td_round_up((int64_t)bytes, TD_ALIGNMENT);
}

static td_status prepare_convolution(td_call *call, direction way, convolution *state) {
    const td_tensor *first = td_input(call, 0), *second = td_input(call, 1);
    const td_tensor *filter = way == FILTER_GRADIENT ? td_output(call, 0) : second;
    const td_tensor *x = way == TRANSPOSED ? td_output(call, 0) : first;
    const td_conv *conv = &state->conv;
    state->direction = way;
    state->conv = td_conv_of(call->attrs, &first->shape, &filter->shape);
    state->is_empty = td_tensor_count(first) == 0 || td_tensor_count(second) == 0;
    state->is_depthwise = way != FILTER_GRADIENT && td_conv_is_depthwise(conv);
    state->images = conv->batch;
    td_cuda_prepare_epilogue(call, epilogue_operands(call), td_activation_read(call->attrs),
                             &state->epilogue);
    if (state->is_empty)
        return TD_OK;
    bool has_channels = state->is_depthwise || conv->inputs > 1;
    if (td_window_taps(&conv->window) > 1 && has_channels &&
        !td_attr_int_or(call->attrs, "taps_first", 0))
        state->filter_bytes = (size_t)td_round_up(
            td_tensor_count(filter) * (int64_t)td_dtype_size(filter->dtype), TD_ALIGNMENT);
    if (!state->is_depthwise && !td_window_is_pointwise(&conv->window))
        size_patches(state, x->dtype);
    return TD_OK;
}

static td_status prepare_forward(td_call *call, void *state) {
    return prepare_convolution(call, FORWARD, state);
}

static td_status prepare_transposed(td_call *call, void *state) {
    return prepare_convolution(call, TRANSPOSED, state);
}

static td_status prepare_filter_gradient(td_call *call, void *state) {
    return prepare_convolution(call, FILTER_GRADIENT, state);
}

/* The product for some images. In `tensors`, their patches take the place of X. */
static td_multiplication multiplication_of(const convolution *state, int64_t images,
                                           const td_elements tensors[TENSORS]) {
    enum { PIXELS, OUTPUTS, PATCH, GROUPS, AXES };
    const td_conv *conv = &state->conv;
    int64_t patch = conv->inputs * td_window_taps(&conv->window);
    const int64_t sizes[] = {images * td_window_outputs(&conv->window), conv->outputs, patch,
                             conv->groups};
    const int64_t strides[][AXES] = {[X] = {conv->groups * patch, 0, 1, patch},
                                     [FILTER] = {0, patch, 1, conv->outputs * patch},
                                     [Y] = {conv->groups * conv->outputs, 1, 0, conv->outputs}};
    /* Which tensors are its A, B and Y, and which axes its rows, columns, depth and batch. */
    static const struct {
        int operands[3], loops[AXES];
    } forms[] = {[FORWARD] = {{X, FILTER, Y}, {PIXELS, OUTPUTS, PATCH, GROUPS}},
                 [TRANSPOSED] = {{Y, FILTER, X}, {PIXELS, PATCH, OUTPUTS, GROUPS}},
                 [FILTER_GRADIENT] = {{Y, X, FILTER}, {OUTPUTS, PATCH, PIXELS, GROUPS}}};

    td_multiplication product = {.loops = {.fixed = TD_PRODUCT_LOOPS, .count = AXES}};
    for (int operand = TD_A; operand <= TD_Y; operand++) {
        int tensor = forms[state->direction].operands[operand];
        product.operands[operand] = tensors[tensor];
        for (int loop = 0; loop < AXES; loop++) {
            int axis = forms[state->direction].loops[loop];
            product.loops.sizes[loop] = sizes[axis];
            product.loops.operands[operand].strides[loop] = strides[tensor][axis];
        }
    }
    return product;
}

static size_t convolution_workspace(td_call *call) {
    const convolution *state = call->state;
    size_t bytes = state->filter_bytes + state->patch_bytes;
    if (state->is_empty || state->is_depthwise || state->patch_bytes == TD_MAX_WORKSPACE)
        return bytes;
    /* The last, smaller product may suit cuBLAS even if the others are too large for it. */
    const td_elements none[TENSORS] = {0};
    td_multiplication most = multiplication_of(state, state->images, none);
    td_multiplication last = multiplication_of(state, state->conv.batch % state->images, none);
    return bytes + TD_MAX(td_cuda_multiplication_workspace(&most.loops),
                          td_cuda_multiplication_workspace(&last.loops));
}

static td_status convolve_depthwise(td_call *call, const td_elements tensors[TENSORS]) {
    const convolution *state = call->state;
    bool forward = state->direction == FORWARD;
    td_window_work work = {.formula = forward ? TD_DEPTHWISE : TD_DEPTHWISE_TRANSPOSED,
                           .window = state->conv.window,
                           .from = tensors[forward ? X : Y],
                           .other = tensors[FILTER],
                           .to = tensors[forward ? Y : X],
                           .batch = state->conv.batch,
                           .groups = 1,
                           .channels = state->conv.groups};
    TD_LAUNCH(call, td_launch_window, &work);
    return TD_OK;
}

static td_status convolve_images(td_call *call, const td_elements tensors[TENSORS], int64_t first,
                                 int64_t count) {
    const convolution *state = call->state;
    const td_conv *conv = &state->conv;
    int64_t x_each = td_window_inputs(&conv->window) * conv->groups * conv->inputs;
    int64_t y_each = td_window_outputs(&conv->window) * conv->groups * conv->outputs;
    td_elements x = td_elements_from(tensors[X], first * x_each);
    td_elements y = td_elements_from(tensors[Y], first * y_each);
    char *room = (char *)call->workspace + state->filter_bytes;
    td_elements patches = state->patch_bytes ? (td_elements){room, x.dtype} : x;
    td_window_work work = {.formula = TD_TO_PATCHES,
                           .window = conv->window,
                           .from = x,
                           .to = patches,
                           .batch = count,
                           .groups = conv->groups,
                           .channels = conv->inputs};
    if (state->patch_bytes && state->direction != TRANSPOSED)
        TD_LAUNCH(call, td_launch_window, &work);

    const td_elements operands[] = {[X] = patches, [FILTER] = tensors[FILTER], [Y] = y};
    td_multiplication product = multiplication_of(state, count, operands);
    product.accumulate = state->direction == FILTER_GRADIENT && first > 0;
    product.workspace = room + state->patch_bytes;
    TD_TRY(td_cuda_multiply(call, &product));
    if (state->patch_bytes && state->direction == TRANSPOSED) {
        work.formula = TD_FROM_PATCHES;
        work.from = patches;
        work.to = x;
        TD_LAUNCH(call, td_launch_window, &work);
    }
    return TD_OK;
}

/* Transposes each of `count` matrices. */
static td_status transpose(td_call *call, td_elements to, td_elements from, int64_t count,
                           int64_t height, int64_t width) {
    return td_cuda_move(call, to, from,
                        (td_strided){TD_SHAPE(count, width, height),
                                     .from.strides = {height * width, 1, width},
                                     .to.strides = {height * width, height, 1}});
}

static td_status sum_products(td_call *call) {
    const convolution *state = call->state;
    const td_conv *conv = &state->conv;
    const int *roles = ROLES[state->direction];
    td_elements tensors[TENSORS] = {0};
    tensors[roles[0]] = td_elements_of(td_input(call, 0));
    tensors[roles[1]] = td_elements_of(td_input(call, 1));
    tensors[roles[2]] = td_elements_of(td_output(call, 0));
    if (state->is_empty)
        return td_cuda_fill(call, td_output(call, 0), NULL);

    td_elements given_filter = tensors[FILTER];
    td_shape stack = td_conv_filter_stack(conv);
    int64_t rows = stack.sizes[0], channels = stack.sizes[1], taps = stack.sizes[2];
    if (state->filter_bytes)
        tensors[FILTER].data = call->workspace;
    if (state->filter_bytes && state->direction != FILTER_GRADIENT)
        TD_TRY(transpose(call, tensors[FILTER], given_filter, rows, channels, taps));
    if (state->is_depthwise)
        return convolve_depthwise(call, tensors);
    for (int64_t first = 0; first < conv->batch; first += state->images)
        TD_TRY(convolve_images(call, tensors, first, TD_MIN(state->images, conv->batch - first)));
    if (state->filter_bytes && state->direction == FILTER_GRADIENT)
        TD_TRY(transpose(call, given_filter, tensors[FILTER], rows, taps, channels));
    return TD_OK;
}

static td_status convolve(td_call *call) {
    const convolution *state = call->state;
    TD_TRY(sum_products(call));
    return td_cuda_run_epilogue(call, epilogue_operands(call), &state->epilogue);
}

/* ---- Pools ---- */

static td_status prepare_pool(td_call *call, td_window_formula formula, td_window_work *work) {
    const td_shape *result = &td_output(call, 0)->shape;
    *work = (td_window_work){.formula = formula,
                             .window = td_window_of(call->attrs),
                             .divisor = (td_divisor)td_attr_int_or(call->attrs, "divisor", 0),
                             .batch = result->sizes[0],
                             .groups = 1,
                             .channels = td_channel_count(result)};
    return TD_OK;
}

#define DEFINE_POOL(name, formula)                                                                 \
    static td_status name(td_call *call, void *state) {                                            \
        return prepare_pool(call, formula, state);                                                 \
    }

DEFINE_POOL(prepare_max, TD_POOL_MAX)
DEFINE_POOL(prepare_mean, TD_POOL_MEAN)
DEFINE_POOL(prepare_max_gradient, TD_POOL_MAX_GRADIENT)
DEFINE_POOL(prepare_mean_gradient, TD_POOL_MEAN_GRADIENT)

static td_status pool(td_call *call) {
    td_window_work work = *(const td_window_work *)call->state;
    work.from = td_elements_of(td_input(call, 0));
    work.other = td_elements_of(td_input(call, 1));
    work.to = td_elements_of(td_output(call, 0));
    TD_LAUNCH(call, td_launch_window, &work);
    return TD_OK;
}

#define CONVOLUTION(op, prepare_state, kernel_traits)                                              \
    TD_CUDA_KERNEL(op, TD_FLOATS, convolve, .workspace = convolution_workspace,                    \
                   TD_PREPARE(prepare_state, convolution), .traits = (kernel_traits))
#define POOL(op, prepare_state)                                                                    \
    TD_CUDA_KERNEL(op, TD_FLOATS, pool, TD_PREPARE(prepare_state, td_window_work))

static const td_kernel kernels[] = {
    CONVOLUTION("Convolve", prepare_forward, TD_PREFERS_FLOAT16 | TD_PREFERS_TAPS_FIRST),
    CONVOLUTION("ConvolveTransposed", prepare_transposed, TD_PREFERS_FLOAT16),
    CONVOLUTION("ConvolveFilterGradient", prepare_filter_gradient, TD_PREFERS_FLOAT16),
    POOL("WindowMax", prepare_max),
    POOL("WindowMean", prepare_mean),
    POOL("WindowMaxGradient", prepare_max_gradient),
    POOL("WindowMeanGradient", prepare_mean_gradient),
};
TD_REGISTER_CUDA_KERNELS(kernels);
