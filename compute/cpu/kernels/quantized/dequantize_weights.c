/* The kernel of DequantizeWeights. It takes a stretch of codes at a time, and lays out beside them
 * the scale and the zero point of each. */
#include "compute/core/kernel.h"
#include "compute/core/rounding.h"
#include "compute/cpu/vector/convert.h"
#include "compute/ops/quantized/weights.h"

enum { STRETCH = 512, TILE = 32 * STRETCH };

/* The codes as [outer, size, inner], with `size` along the axis. */
typedef struct {
    int64_t size, inner, block_size;
} weights_state;

typedef struct {
    const weights_state *state;
    td_isa isa;
    const td_tensor *codes, *scale, *zero_point;
    float *y;
} weights_work;

/* The parameters of `count` adjacent codes: either one, or as many that are adjacent too. */
typedef struct {
    int64_t first, count;
    bool varies;
} parameter_run;

static td_status prepare_weights(td_call *call, void *memory) {
    const td_shape *shape = &td_input(call, TD_WEIGHT_CODES)->shape;
    int axis = (int)td_attr_int(call->attrs, "axis");
    *(weights_state *)memory =
        (weights_state){shape->sizes[axis], td_shape_product(shape, axis + 1, shape->rank),
                        td_attr_int(call->attrs, "block_size")};
    return TD_OK;
}

static parameter_run run_at(const weights_work *work, int64_t code) {
    const int64_t size = work->state->size, inner = work->state->inner;
    const int64_t block = work->state->block_size;
    if (td_tensor_count(work->scale) == 1)
        return (parameter_run){0, STRETCH, false};
    int64_t within = code % inner, place = code / inner % size, outer = code / inner / size;
    if (block == 0)
        return (parameter_run){place, inner == 1 ? size - place : inner - within, inner == 1};
    int64_t first = (((outer * td_divide_up(size, block)) + (place / block)) * inner) + within;
    if (inner > 1)
        return (parameter_run){first, inner - within, true};
    return (parameter_run){first, TD_MIN(block - (place % block), size - place), false};
}

static void read_floats(const weights_work *work, const td_tensor *tensor, int64_t first,
                        int64_t count, float *to) {
    const char *from = (const char *)tensor->data + ((size_t)first * td_dtype_size(tensor->dtype));
    td_vector_convert(work->isa)->convert(to, TD_FLOAT32, from, tensor->dtype, (size_t)count);
}

static void spread(const weights_work *work, const td_tensor *parameter, parameter_run run,
                   float *to) {
    to[0] = 0;
    run.varies &= parameter != NULL;
    if (parameter)
        read_floats(work, parameter, run.first, run.varies ? run.count : 1, to);
    for (int64_t i = 1; i < run.count && !run.varies; i++)
        to[i] = to[0];
}

static void dequantize_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const weights_work *work = context;
    float scales[STRETCH], zero_points[STRETCH];
    read_floats(work, work->codes, first, end - first, work->y + first);
    while (first < end) {
        parameter_run run = run_at(work, first);
        run.count = TD_MIN(run.count, TD_MIN(STRETCH, end - first));
        spread(work, work->scale, run, scales);
        spread(work, work->zero_point, run, zero_points);
        for (int64_t i = 0; i < run.count; i++)
            work->y[first + i] = (work->y[first + i] - zero_points[i]) * scales[i];
        first += run.count;
    }
}

static td_status run_weights(td_call *call) {
    weights_work work = {.state = call->state,
                         .isa = td_job_isa(call->job),
                         .codes = td_input(call, TD_WEIGHT_CODES),
                         .scale = td_input(call, TD_WEIGHT_SCALE),
                         .zero_point = td_input(call, TD_WEIGHT_ZERO_POINT),
                         .y = td_output(call, 0)->data};
    return td_parallel_ranges(call->job, td_tensor_count(work.codes), TILE, dequantize_range,
                              &work);
}

static const td_kernel kernels[] = {
    {"DequantizeWeights", TD_ONLY(TD_INT8) | TD_ONLY(TD_UINT8), run_weights,
     TD_PREPARE(prepare_weights, weights_state)},
};
TD_REGISTER_KERNELS(kernels);
