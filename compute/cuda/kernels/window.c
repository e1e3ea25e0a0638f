/* Pools, and convolutions as products with patches: [output pixels, input channels, taps], whose
 * rows are in the filter's own order. Patches are made for some images at a time. */
#include "compute/cuda/kernels/kernel.h"
#include "compute/ops/conv.h"
#include "compute/ops/product.h"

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
    c.is_direct = way == FORWARD && td_conv_is_depthwise(&c.conv);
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
        return c.patch_bytes;
    /* The last images may be too few for what ruled cuBLAS out for the others. */
    td_multiplication most = multiplication_of(&c, c.images, c.x, c.y);
    td_multiplication rest = multiplication_of(&c, c.conv.batch % c.images, c.x, c.y);
    return c.patch_bytes + TD_MAX(td_cuda_multiplication_workspace(&most.loops),
                                  td_cuda_multiplication_workspace(&rest.loops));
}

static td_status convolve_images(td_call *call, const convolution *c, int64_t first,
                                 int64_t count) {
    const td_conv *conv = &c->conv;
    int64_t channels = conv->groups * conv->inputs;
    td_elements x = td_elements_from(c->x, first * td_window_inputs(&conv->window) * channels);
    td_elements y = td_elements_from(c->y, first * td_window_outputs(&conv->window) * conv->groups *
                                               conv->outputs);
    td_elements patches = c->patch_bytes ? (td_elements){call->workspace, x.dtype} : x;
    td_window_work work = {TD_TO_PATCHES, conv->window,   .from = x,
                           .to = patches, .batch = count, .channels = channels};
    if (c->is_direct) {
        work.formula = TD_DEPTHWISE;
        work.other = c->filter;
        work.to = y;
    }
    if (c->is_direct || (c->patch_bytes && c->direction != TRANSPOSED))
        TD_LAUNCH(call, td_launch_window, &work);
    if (c->is_direct)
        return TD_OK;

    td_multiplication product = multiplication_of(c, count, patches, y);
    product.accumulate = c->direction == FILTER_GRADIENT && first > 0;
    product.workspace = (char *)call->workspace + c->patch_bytes;
    TD_TRY(td_cuda_multiply(call, &product));
    if (c->patch_bytes && c->direction == TRANSPOSED) {
        work.formula = TD_FROM_PATCHES;
        work.from = patches;
        work.to = x;
        TD_LAUNCH(call, td_launch_window, &work);
    }
    return TD_OK;
}

static td_status convolve(td_call *call, direction way) {
    convolution c = read_convolution(call, way);
    if (c.is_empty)
        TD_TRY(td_cuda_fill(call, td_output(call, 0), NULL));
    for (int64_t first = 0; first < c.conv.batch && !c.is_empty; first += c.images)
        TD_TRY(convolve_images(call, &c, first, TD_MIN(c.images, c.conv.batch - first)));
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
                           result->shape.sizes[0],
                           td_channel_count(&result->shape)};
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
