/* The weights meet one of three products: that of float32 panels, the same on narrow weights
 * (narrow.h), or for a quantized layer that of bytes, after each row of A is rounded. */
#include "compute/cpu/kernels/nn/layer_weights.h"

#include "compute/core/rounding.h"
#include "compute/core/stacked_format.h"
#include "compute/cpu/kernels/quantized/narrow_operand.h"
#include "compute/cpu/vector/quantize.h"

#include <string.h>

enum { MOST_ROUNDED_ROWS = 192 };
#define ROUNDED_BYTES ((int64_t)(TD_LAYER_SCRATCH_BYTES - TD_INTEGER_SCRATCH_BYTES))
_Static_assert(TD_GEMM_SCRATCH_BYTES <= TD_LAYER_SCRATCH_BYTES, "a float product's scratch fits");
_Static_assert(ROUNDED_BYTES >= TD_MAX_INTEGER_DEPTH, "a rounded row fits");

static const td_narrow_layout columns_first = {.column_axis = 0};

bool td_layer_weights_are_supported(td_call *call) {
    return !td_attr_int(call->attrs, "quantized") ||
           TD_MAX(td_input(call, TD_LAYER_W)->shape.sizes[1],
                  td_input(call, TD_LAYER_R)->shape.sizes[1]) <= TD_MAX_INTEGER_DEPTH;
}

static td_format matrix_format(const td_tensor *weights, bool quantized) {
    return quantized ? TD_BYTE_PANELS_LAST
                     : td_narrow_format(&columns_first, TD_WEIGHT_CODES, weights);
}

td_format td_layer_weights_format(td_call *call, size_t position, bool quantized) {
    return td_stacked(matrix_format(td_input(call, position), quantized));
}

static size_t packed_bytes(const td_tensor *weights, bool quantized) {
    return td_format_bytes(td_stacked(matrix_format(weights, quantized)), weights->dtype,
                           &weights->shape);
}

/* One direction's part of W or R, of its scales and of its zero points. */
typedef struct {
    td_tensor parts[TD_WEIGHT_INPUTS];
    const td_tensor *present[TD_WEIGHT_INPUTS];
} direction_tensors;

static void find_direction(td_call *call, size_t position, bool quantized, const char *packed,
                           int64_t direction, direction_tensors *found) {
    const size_t scale = td_layer_scale_of(position), positions[] = {position, scale, scale + 1};
    for (int which = 0; which < TD_WEIGHT_INPUTS; which++) {
        const td_tensor *whole = td_input(call, positions[which]);
        found->present[which] = whole ? &found->parts[which] : NULL;
        if (!whole)
            continue;
        const bool is_matrix = which == TD_WEIGHT_CODES;
        const size_t bytes = is_matrix ? packed_bytes(whole, quantized) : td_tensor_bytes(whole);
        const size_t offset = bytes / (size_t)whole->shape.sizes[0] * (size_t)direction;
        found->parts[which] = (td_tensor){
            .dtype = whole->dtype,
            .format = is_matrix ? matrix_format(whole, quantized) : TD_PLAIN,
            .shape = td_stacked_item_shape(&whole->shape),
            .data = packed ? (char *)(is_matrix ? packed : whole->data) + offset : NULL};
    }
}

static size_t packing_room(td_call *call, size_t position, bool quantized) {
    const td_tensor *given = td_input(call, position);
    bool is_packed = given->format == td_layer_weights_format(call, position, quantized);
    return is_packed ? 0 : packed_bytes(given, quantized);
}

size_t td_layer_weights_workspace(td_call *call, size_t position, bool quantized) {
    direction_tensors first;
    find_direction(call, position, quantized, NULL, 0, &first);
    const size_t directions = (size_t)td_input(call, position)->shape.sizes[0];
    return packing_room(call, position, quantized) +
           (quantized ? 0 : directions * td_narrow_workspace(&columns_first, first.present));
}

static void open_bytes(const td_tensor *parts, td_layer_weights *weights) {
    const td_tensor *codes = &parts[TD_WEIGHT_CODES];
    const uint8_t *zeros = parts[TD_WEIGHT_ZERO_POINT].data;
    const bool are_equal = memcmp(zeros, zeros + 1, (size_t)weights->columns - 1) == 0;
    weights->integers =
        (td_integer_gemm){.a_dtype = TD_UINT8,
                          .groups = 1,
                          .b = td_byte_panels_of(codes->format, &codes->shape, codes->data),
                          .b_dtype = codes->dtype,
                          .b_zero_points = {zeros, are_equal ? 1 : weights->columns},
                          .scale = parts[TD_WEIGHT_SCALE].data,
                          .shift = weights->bias,
                          .epilogue.dtype = TD_FLOAT32};
}

td_status td_layer_weights_open(td_call *call, size_t position, bool quantized, void *workspace,
                                td_layer_weights *weights) {
    const td_tensor *given = td_input(call, position);
    const size_t packing = packing_room(call, position, quantized);
    if (packing)
        TD_TRY(td_format_pack(call->job, td_layer_weights_format(call, position, quantized),
                              given->dtype, &given->shape, given->data, workspace));
    const int64_t *sizes = given->shape.sizes, columns = sizes[quantized ? 2 : 1];
    const float *biases = td_input(call, TD_LAYER_BIASES)->data;
    char *room = (char *)workspace + packing;
    for (int64_t i = 0; i < sizes[0]; i++) {
        direction_tensors own;
        find_direction(call, position, quantized, packing ? workspace : given->data, i, &own);
        weights[i] =
            (td_layer_weights){.depth = sizes[quantized ? 1 : 2],
                               .columns = columns,
                               .bytes = td_tensor_bytes(&own.parts[TD_WEIGHT_CODES]),
                               .bias = biases + (((2 * i) + (position == TD_LAYER_R)) * columns)};
        if (quantized) {
            open_bytes(own.parts, &weights[i]);
            continue;
        }
        TD_TRY(td_narrow_of(call->job, &columns_first, own.present, room, &weights[i].floats));
        room += td_narrow_workspace(&columns_first, own.present);
    }
    return TD_OK;
}

static void multiply_floats(td_isa isa, const td_layer_product *product,
                            const td_layer_columns *part, void *scratch) {
    const td_layer_weights *weights = product->weights;
    td_gemm gemm = {.rows = product->rows,
                    .columns = part->end - part->first,
                    .depth = weights->depth,
                    .a = product->a,
                    .a_row_stride = product->a_stride,
                    .a_depth_stride = 1,
                    .b_is_warm = !product->is_cold,
                    .c = part->c,
                    .c_row_stride = product->c_stride,
                    .epilogue.shift = weights->bias + part->first};
    if (weights->floats.elements.dtype == TD_FLOAT32) {
        gemm.b = (const float *)weights->floats.elements.data + (part->first * weights->depth);
        gemm.b_panel_stride = weights->depth * TD_PANEL_WIDTH;
    } else {
        gemm.narrow = (td_narrow_part){&weights->floats, .first_column = part->first};
    }
    td_gemm_run_serial(isa, &gemm, scratch);
}

/* The product of only those columns. */
static td_integer_gemm integer_columns(td_integer_gemm gemm, const td_layer_columns *part) {
    gemm.b = td_byte_panels_slice(gemm.b, part->first, part->end);
    if (gemm.b_zero_points.count > 1)
        gemm.b_zero_points =
            (td_spread){(const uint8_t *)gemm.b_zero_points.data + part->first, gemm.b.columns};
    gemm.scale += part->first;
    gemm.shift += part->first;
    return gemm;
}

static void multiply_bytes(td_isa isa, const td_layer_product *product, int64_t top, int64_t rows,
                           void *scratch) {
    const int64_t depth = product->weights->depth;
    uint8_t zeros[MOST_ROUNDED_ROWS], *rounded = (uint8_t *)scratch + TD_INTEGER_SCRATCH_BYTES;
    float scales[MOST_ROUNDED_ROWS];
    for (int64_t i = 0; i < rows; i++) {
        const float *row = product->a + ((top + i) * product->a_stride);
        td_grid_for_range(td_quantizing(isa)->find_range(row, depth), &scales[i], &zeros[i]);
        td_quantizing(isa)->quantize(rounded + (i * depth), row, depth, scales[i], zeros[i]);
    }
    for (int i = 0; i < product->part_count; i++) {
        td_integer_gemm gemm = integer_columns(product->weights->integers, &product->parts[i]);
        gemm.rows = rows;
        gemm.a = rounded;
        gemm.a_zero_points = (td_spread){zeros, rows};
        gemm.row_scales = (td_spread){scales, rows};
        gemm.c = product->parts[i].c + (top * product->c_stride);
        gemm.c_row_stride = product->c_stride;
        td_integer_gemm_run_serial(isa, &gemm, 0, gemm.b.columns, scratch);
    }
}

void td_layer_multiply(td_isa isa, const td_layer_product *product, void *scratch) {
    if (product->weights->floats.elements.data) {
        for (int i = 0; i < product->part_count; i++)
            multiply_floats(isa, product, &product->parts[i], scratch);
        return;
    }
    const int64_t most = TD_MIN(MOST_ROUNDED_ROWS, ROUNDED_BYTES / product->weights->depth);
    for (int64_t top = 0; top < product->rows; top += most)
        multiply_bytes(isa, product, top, TD_MIN(most, product->rows - top), scratch);
}
