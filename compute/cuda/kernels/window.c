/* Pools, and convolutions as products with patches: [output pixels, groups, taps, input channels].
 * Channels come last there as in the images, so the filter is reordered to match. Patches are made
 * for some images at a time. */
#include "compute/cuda/kernels/kernel.h"
#include "compute/ops/math/product.h"
#include "compute/ops/vision/conv.h"

#define MOST_PATCH_BYTES ((int64_t)256 << 20) /* unless one image needs more */

typedef enum { FORWARD, TRANSPOSED, FILTER_GRADIENT } direction;

typedef struct {
    direction direction;
    td_conv conv;
    td_elements x, y, filter; /* the window's input and output */
    bool is_empty;            /* the result is sums of no terms */
    bool is_direct;           /* it needs no product */
    int64_t images;           /* at a time */
    size_t patch_bytes;       /* 0 if `x` is its own patches */
    size_t filter_bytes;      /* of its reordered copy; 0 if it needs none */
} convolution;

static convolution read_convolution(td_call *call, direction way) {
    const td_tensor *first = td_input(call, 0), *second = td_input(call, 1);
    const td_tensor *result = td_output(call, 0),
                    *filter = way == FILTER_GRADIENT ? result : second;
    convolution c = {way,
                     td_conv_of(call->attrs, &first->shape, &filter->shape),
                     td_elements_of(way == TRANSPOSED ? result : first),
                     td_elements_of(way == FORWARD      ? result
                                    : way == TRANSPOSED ? first
                                                        : second),
                     td_elements_of(filter),
                     .is_empty = td_tensor_count(first) == 0 || td_tensor_count(second) == 0};
    c.is_direct = way != FILTER_GRADIENT && td_conv_is_depthwise(&c.conv);
    if (!c.is_empty && td_window_taps(&c.conv.window) > 1 && (c.is_direct || c.conv.inputs > 1) &&
        !td_attr_int(call->attrs, "taps_first"))
        c.filter_bytes = (size_t)td_round_up(
            td_tensor_count(filter) * (int64_t)td_dtype_size(filter->dtype), TD_ALIGNMENT);
    c.images = c.conv.batch;
    if (c.is_empty || c.is_direct || td_window_is_pointwise(&c.conv.window))
        return c;
    double image_bytes = (double)td_window_outputs(&c.conv.window) *
                         (double)(c.conv.groups * c.conv.inputs * td_window_taps(&c.conv.window)) *
                         (double)td_dtype_size(c.x.dtype);
    c.images = (int64_t)TD_MAX(1, TD_MIN((double)c.images, (double)MOST_PATCH_BYTES / image_bytes));
    double bytes = TD_MIN(image_bytes * (double)c.images, (double)TD_MAX_WORKSPACE);
    c.patch_bytes = (size_t)td_round_up((int64_t)bytes, TD_ALIGNMENT);
    return c;
}

/* Each direction has a different one of the three as its result. */
static td_multiplication multiplication_of(const convolution *c, int64_t images,
                                           td_elements patches, td_elements y) {
    enum { PIXELS, OUTPUTS, PATCH, GROUPS, AXES };
    enum { PATCHES, FILTER, Y };
    const td_conv *conv = &c->conv;
    int64_t patch = conv->inputs * td_window_taps(&conv->window);
    const int64_t sizes[] = {images * td_window_outputs(&conv->window), conv->outputs, patch,
                             conv->groups};
    const int64_t strides[][AXES] = {[PATCHES] = {conv->groups * patch, 0, 1, patch},
                                     [FILTER] = {0, patch, 1, conv->outputs * patch},
                                     [Y] = {conv->groups * conv->outputs, 1, 0, conv->outputs}};
    const td_elements tensors[] = {patches, c->filter, y};
    static const struct {
        int operands[3], loops[AXES];
    } roles[] = {[FORWARD] = {{PATCHES, FILTER, Y}, {PIXELS, OUTPUTS, PATCH, GROUPS}},
                 [TRANSPOSED] = {{Y, FILTER, PATCHES}, {PIXELS, PATCH, OUTPUTS, GROUPS}},
                 [FILTER_GRADIENT] = {{Y, PATCHES, FILTER}, {OUTPUTS, PATCH, PIXELS, GROUPS}}};

    td_multiplication product = {{TD_PRODUCT_LOOPS, AXES}};
    for (int operand = TD_A; operand <= TD_Y; operand++) {
        int tensor = roles[c->direction].operands[operand];
        product.operands[operand] = tensors[tensor];
        for (int loop = 0; loop < AXES; loop++) {
            int axis = roles[c->direction].loops[loop];
            product.loops.sizes[loop] = sizes[axis];
            product.loops.operands[operand].strides[loop] = strides[tensor][axis];
        }
    }
    return product;
}

static size_t workspace(td_call *call, direction way) {
    convolution c = read_convolution(call, way);
    if (c.is_empty || c.is_direct || c.patch_bytes == TD_MAX_WORKSPACE)
        return c.filter_bytes + c.patch_bytes;
    /* The last images may be too few for what ruled cuBLAS out for the others. */
    td_multiplication most = multiplication_of(&c, c.images, c.x, c.y);
    td_multiplication rest = multiplication_of(&c, c.conv.batch % c.images, c.x, c.y);
    return c.filter_bytes + c.patch_bytes +
           TD_MAX(td_cuda_multiplication_workspace(&most.loops),
                  td_cuda_multiplication_workspace(&rest.loops));
}

static td_status convolve_directly(td_call *call, const convolution *c) {
    bool forward = c->direction == FORWARD;
    td_window_work work = {forward ? TD_DEPTHWISE : TD_DEPTHWISE_TRANSPOSED,
                           c->conv.window,
                           .from = forward ? c->x : c->y,
                           .other = c->filter,
                           .to = forward ? c->y : c->x,
                           .batch = c->conv.batch,
                           .groups = 1,
                           .channels = c->conv.groups};
    TD_LAUNCH(call, td_launch_window, &work);
    return TD_OK;
}

static td_status convolve_images(td_call *call, const convolution *c, int64_t first,
                                 int64_t count) {
    const td_conv *conv = &c->conv;
    td_elements x = td_elements_from(c->x, first * td_window_inputs(&conv->window) * conv->groups *
                                               conv->inputs);
    td_elements y = td_elements_from(c->y, first * td_window_outputs(&conv->window) * conv->groups *
                                               conv->outputs);
    char *room = (char *)call->workspace + c->filter_bytes;
    td_elements patches = c->patch_bytes ? (td_elements){room, x.dtype} : x;
    td_window_work work = {TD_TO_PATCHES,           conv->window,   .from = x,
                           .to = patches,           .batch = count, .groups = conv->groups,
                           .channels = conv->inputs};
    if (c->patch_bytes && c->direction != TRANSPOSED)
        TD_LAUNCH(call, td_launch_window, &work);

    td_multiplication product = multiplication_of(c, count, patches, y);
    product.accumulate = c->direction == FILTER_GRADIENT && first > 0;
    product.workspace = room + c->patch_bytes;
    TD_TRY(td_cuda_multiply(call, &product));
    if (c->patch_bytes && c->direction == TRANSPOSED) {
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

static td_status sum_products(td_call *call, convolution c) {
    const td_conv *conv = &c.conv;
    td_elements given = c.filter;
    td_shape stack = td_conv_filter_stack(conv);
    int64_t rows = stack.sizes[0], channels = stack.sizes[1], taps = stack.sizes[2];
    if (c.filter_bytes)
        c.filter.data = call->workspace;
    if (c.filter_bytes && c.direction != FILTER_GRADIENT)
        TD_TRY(transpose(call, c.filter, given, rows, channels, taps));
    if (c.is_direct)
        return convolve_directly(call, &c);
    for (int64_t first = 0; first < conv->batch; first += c.images)
        TD_TRY(convolve_images(call, &c, first, TD_MIN(c.images, conv->batch - first)));
    if (c.filter_bytes && c.direction == FILTER_GRADIENT)
        TD_TRY(transpose(call, given, c.filter, rows, taps, channels));
    return TD_OK;
}

static td_status convolve(td_call *call, direction way) {
    convolution c = read_convolution(call, way);
    TD_TRY(c.is_empty ? td_cuda_fill(call, td_output(call, 0), NULL) : sum_products(call, c));
    return td_cuda_finish(call, td_output(call, 0), td_input(call, TD_CONV_SCALE),
                          td_input(call, TD_CONV_SHIFT), td_input(call, TD_CONV_RESIDUAL),
                          td_activation_read(call->attrs));
}

#define DEFINE_CONVOLUTION(name, way)                                                              \
    static td_status name(td_call *call) {                                                         \
        return convolve(call, way);                                                                \
    }                                                                                              \
    static size_t name##_workspace(td_call *call) {                                                \
        return workspace(call, way);                                                               \
    }

DEFINE_CONVOLUTION(forward, FORWARD)
DEFINE_CONVOLUTION(transposed, TRANSPOSED)
DEFINE_CONVOLUTION(filter_gradient, FILTER_GRADIENT)

static td_status pool(td_call *call, td_window_formula formula) {
    td_tensor *result = td_output(call, 0);
    td_window_work work = {formula,
                           td_window_of(call->attrs),
                           (td_divisor)td_attr_int(call->attrs, "divisor"),
                           td_elements_of(td_input(call, 0)),
                           td_elements_of(td_input(call, 1)),
                           td_elements_of(result),
                           .batch = result->shape.sizes[0],
                           .groups = 1,
                           .channels = td_channel_count(&result->shape)};
    TD_LAUNCH(call, td_launch_window, &work);
    return TD_OK;
}

#define DEFINE_POOL(name, formula)                                                                 \
    static td_status name(td_call *call) {                                                         \
        return pool(call, formula);                                                                \
    }

DEFINE_POOL(max, TD_POOL_MAX)
DEFINE_POOL(mean, TD_POOL_MEAN)
DEFINE_POOL(max_gradient, TD_POOL_MAX_GRADIENT)
DEFINE_POOL(mean_gradient, TD_POOL_MEAN_GRADIENT)

static const td_kernel kernels[] = {
    TD_CUDA_KERNEL("Convolve", TD_FLOATS, forward, .workspace = forward_workspace),
    TD_CUDA_KERNEL("ConvolveTransposed", TD_FLOATS, transposed, .workspace = transposed_workspace),
    TD_CUDA_KERNEL("ConvolveFilterGradient", TD_FLOATS, filter_gradient,
                   .workspace = filter_gradient_workspace),
    TD_CUDA_KERNEL("WindowMax", TD_FLOATS, max),
    TD_CUDA_KERNEL("WindowMean", TD_FLOATS, mean),
    TD_CUDA_KERNEL("WindowMaxGradient", TD_FLOATS, max_gradient),
    TD_CUDA_KERNEL("WindowMeanGradient", TD_FLOATS, mean_gradient),
};
TD_REGISTER_CUDA_KERNELS(kernels);
