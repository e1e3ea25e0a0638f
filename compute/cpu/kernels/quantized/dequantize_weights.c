/* The kernel of DequantizeWeights, DequantizeBlocks and GatherWeights. It takes a stretch of one
 * row of codes at a time, and lays out beside them the scale and the zero point of each.
 *
 * A row is what has one index on the first axis. The panels of a product whose columns are on that
 * axis can be read as they are, so a weight that a product reads too is held once. Of a matrix that
 * is `transposed`, the rows are on the second axis instead, and all else here is seen that way. */
#include "compute/core/kernel.h"
#include "compute/core/word_panels.h"
#include "compute/cpu/vector/convert.h"
#include "compute/ops/quantized/narrow.h"
#include "compute/ops/shape/index.h"

enum { STRETCH = 512, TILE = 32 * STRETCH };

typedef struct {
    td_encoding encoding;
    bool is_transposed;
    int64_t rows, row_length; /* of the widened weight */
    int64_t size, inner;      /* the same as [outer, size, inner], with `size` along the axis */
} weights_state;

/* One of the weight's tensors. */
typedef struct {
    const td_tensor *tensor; /* or NULL */
    int bits;
    int64_t row_length;       /* in elements of `bits` */
    int64_t row_stride, step; /* between those, in the plain format */
} source;

typedef struct {
    const weights_state *state;
    td_isa isa;
    source codes, scale, zero_point;
    const td_tensor *indices; /* or NULL for all the rows */
    float *y;
} weights_work;

/* The parameters of `count` adjacent codes: either one, or as many that are adjacent too. */
typedef struct {
    int64_t first, count;
    bool varies;
} parameter_run;

static td_format weights_format(td_call *call, size_t input) {
    const td_tensor *tensor = td_input(call, input);
    const td_format format = tensor->format;
    const bool has_rows_as_columns = format == TD_PANELS_FIRST || format == TD_HALF_PANELS_FIRST ||
                                     format == TD_WORD_PANELS_FIRST;
    bool can_read = format == TD_PLAIN || format == TD_WORD_PANELS_ROWS ||
                    (has_rows_as_columns && tensor->shape.rank == 2);
    if (td_attr_int_or(call->attrs, "transposed", 0))
        can_read = format == TD_PLAIN || format == TD_PANELS_LAST ||
                   format == TD_HALF_PANELS_LAST || format == TD_WORD_PANELS_LAST;
    return input < TD_WEIGHT_INPUTS && can_read ? TD_ANY_FORMAT : TD_PLAIN;
}

static td_status prepare_weights(td_call *call, void *memory) {
    td_encoding encoding = td_encoding_of(call->attrs);
    td_shape shape = td_widened_shape(&encoding, &td_input(call, TD_WEIGHT_CODES)->shape);
    const bool is_transposed = td_attr_int_or(call->attrs, "transposed", 0);
    if (is_transposed) {
        shape = TD_SHAPE(shape.sizes[1], shape.sizes[0]);
        encoding.granularity.axis = 1 - encoding.granularity.axis;
    }
    const int axis = encoding.granularity.axis;
    *(weights_state *)memory =
        (weights_state){encoding,          is_transposed,
                        shape.sizes[0],    td_shape_product(&shape, 1, shape.rank),
                        shape.sizes[axis], td_shape_product(&shape, axis + 1, shape.rank)};
    return TD_OK;
}

/* ---- Reading some elements of a row, as floats ---- */

static source source_of(const weights_state *state, const td_tensor *tensor) {
    if (!tensor)
        return (source){0};
    const int own = td_dtype_bits(tensor->dtype);
    const int bits = tensor->dtype == TD_UINT8 && state->encoding.bits ? state->encoding.bits : own;
    const int first_axis = tensor->shape.rank > 1 || state->encoding.granularity.block_size ? 1 : 0;
    if (state->is_transposed && tensor->shape.rank == 2)
        return (source){tensor, bits, tensor->shape.sizes[0], 1, tensor->shape.sizes[1]};
    const int64_t length =
        td_shape_product(&tensor->shape, first_axis, tensor->shape.rank) * own / bits;
    return (source){tensor, bits, length, length, 1};
}

/* Where the column that holds a row starts, in panels of `depth` elements by TD_PANEL_WIDTH. */
static int64_t column_start(int64_t row, int64_t depth) {
    return (row / TD_PANEL_WIDTH * depth * TD_PANEL_WIDTH) + (row % TD_PANEL_WIDTH);
}

static const uint32_t *words_of(const source *from, int64_t row) {
    return (const uint32_t *)from->tensor->data +
           column_start(row, td_divide_up(from->row_length * from->bits, 32));
}

static void read_codes(const source *from, int64_t row, int64_t first, int64_t count, float *to) {
    const int bits = from->bits;
    const int32_t sign = td_word_signs(from->tensor->dtype) ? 1 << (bits - 1) : 0;
    if (from->tensor->format == TD_PLAIN) {
        for (int64_t i = 0, at = (row * from->row_stride) + (first * from->step); i < count;
             i++, at += from->step)
            to[i] = (float)(((int32_t)td_bits_at(from->tensor->data, bits, at) ^ sign) - sign);
        return;
    }
    const uint32_t *words = words_of(from, row);
    for (int64_t i = 0; i < count; i++)
        to[i] = (float)((int32_t)td_bits_in_column(words, bits, first + i) - sign);
}

static uint16_t packed_half(const source *from, int64_t row, int64_t k) {
    if (from->tensor->dtype == TD_BFLOAT16)
        return (uint16_t)td_bits_in_column(words_of(from, row), 16, k);
    return ((const uint16_t *)
                from->tensor->data)[column_start(row, from->row_length) + (k * TD_PANEL_WIDTH)];
}

static void read_row(td_isa isa, const source *from, int64_t row, int64_t first, int64_t count,
                     float *to) {
    const td_tensor *tensor = from->tensor;
    if (tensor->format == TD_PLAIN && from->bits > 8 && from->step > 1) {
        for (int64_t i = 0; i < count; i++)
            to[i] = (float)td_tensor_double(tensor,
                                            (row * from->row_stride) + ((first + i) * from->step));
    } else if (tensor->format == TD_PLAIN && from->bits >= 8 && from->step == 1) {
        size_t offset = td_dtype_bytes(tensor->dtype, (size_t)((row * from->row_stride) + first));
        td_vector_convert(isa)->convert(to, TD_FLOAT32, (const char *)tensor->data + offset,
                                        tensor->dtype, (size_t)count);
    } else if (from->bits <= 8) {
        read_codes(from, row, first, count, to);
    } else if (from->bits == 16) {
        uint16_t halves[STRETCH];
        for (int64_t i = 0; i < count; i++)
            halves[i] = packed_half(from, row, first + i);
        td_vector_convert(isa)->convert(to, TD_FLOAT32, halves, tensor->dtype, (size_t)count);
    } else {
        const float *column = (const float *)tensor->data + column_start(row, from->row_length);
        for (int64_t i = 0; i < count; i++)
            to[i] = column[(first + i) * TD_PANEL_WIDTH];
    }
}

/* ---- Scales and zero points ---- */

static parameter_run run_at(const weights_work *work, int64_t code) {
    const int64_t size = work->state->size, inner = work->state->inner;
    const int64_t block = work->state->encoding.granularity.block_size;
    if (td_tensor_count(work->scale.tensor) == 1)
        return (parameter_run){0, STRETCH, false};
    int64_t within = code % inner, place = code / inner % size, outer = code / inner / size;
    if (block == 0)
        return (parameter_run){place, inner == 1 ? size - place : inner - within, inner == 1};
    int64_t first = (((outer * td_divide_up(size, block)) + (place / block)) * inner) + within;
    if (inner > 1)
        return (parameter_run){first, inner - within, true};
    return (parameter_run){first, TD_MIN(block - (place % block), size - place), false};
}

static void read_parameters(const weights_work *work, const source *from, parameter_run run,
                            float *to) {
    const int64_t per_row = work->scale.row_length, count = run.varies ? run.count : 1;
    const int bits = work->state->encoding.bits;
    if (from->tensor)
        read_row(work->isa, from, run.first / per_row, run.first % per_row, count, to);
    for (int64_t i = 0; i < count && !from->tensor; i++)
        to[i] = bits ? (float)(1 << (bits - 1)) : 0;
}

/* `y` has the codes from the one with index `first` on. */
static void dequantize(const weights_work *work, int64_t first, int64_t count, float *y) {
    float scales[STRETCH], zero_points[STRETCH];
    for (int64_t done = 0; done < count;) {
        parameter_run run = run_at(work, first + done);
        run.count = TD_MIN(run.count, count - done);
        read_parameters(work, &work->scale, run, scales);
        read_parameters(work, &work->zero_point, run, zero_points);
        for (int64_t i = 0, k = 0; i < run.count; i++, k += run.varies)
            y[done + i] = (y[done + i] - zero_points[k]) * scales[k];
        done += run.count;
    }
}

static void widen_range(void *context, int64_t first, int64_t end, void *scratch) {
    (void)scratch;
    const weights_work *work = context;
    const int64_t length = work->state->row_length;
    for (int64_t count = 0; first < end; first += count) {
        int64_t row = first / length, within = first % length;
        if (work->indices)
            row = td_tensor_int(work->indices, row);
        row += row < 0 ? work->state->rows : 0;
        count = TD_MIN(STRETCH, TD_MIN(length - within, end - first));
        read_row(work->isa, &work->codes, row, within, count, work->y + first);
        if (work->scale.tensor)
            dequantize(work, (row * length) + within, count, work->y + first);
    }
}

static td_status run_weights(td_call *call) {
    const weights_state *state = call->state;
    weights_work work = {.state = state,
                         .isa = td_job_isa(call->job),
                         .codes = source_of(state, td_input(call, TD_WEIGHT_CODES)),
                         .scale = source_of(state, td_input(call, TD_WEIGHT_SCALE)),
                         .zero_point = source_of(state, td_input(call, TD_WEIGHT_ZERO_POINT)),
                         .indices = td_input(call, TD_GATHERED_ROWS),
                         .y = td_output(call, 0)->data};
    for (int64_t i = 0, count = work.indices ? td_tensor_count(work.indices) : 0; i < count; i++) {
        int64_t index = td_tensor_int(work.indices, i);
        if (index < -state->rows || index >= state->rows)
            return td_refuse_index(call->error, index, state->rows);
    }
    return td_parallel_ranges(call->job, td_tensor_count(td_output(call, 0)), TILE, widen_range,
                              &work);
}

#define CODES (TD_NIBBLES | TD_ONLY(TD_INT8) | TD_ONLY(TD_UINT8))
#define HOOKS run_weights, .format = weights_format, TD_PREPARE(prepare_weights, weights_state)

static const td_kernel kernels[] = {
    {"DequantizeWeights", CODES, HOOKS},
    {"DequantizeBlocks", TD_ONLY(TD_UINT8), HOOKS},
    {"GatherWeights", CODES | TD_HALVES | TD_ONLY(TD_FLOAT32), HOOKS},
};
TD_REGISTER_KERNELS(kernels);
