#include "compute/cpu/kernels/nn/layer_weights.h"

#include "compute/core/stacked_format.h"

bool td_layer_weights_are_supported(td_call *call) {
    return td_input(call, TD_LAYER_W)->dtype == TD_FLOAT32 &&
           td_input(call, TD_LAYER_R)->dtype == TD_FLOAT32;
}

td_format td_layer_weights_format(td_call *call, size_t position, bool quantized) {
    (void)call, (void)position, (void)quantized;
    return td_stacked(TD_PANELS_FIRST);
}

size_t td_layer_weights_workspace(td_call *call, size_t position, bool quantized) {
    const td_tensor *given = td_input(call, position);
    td_format format = td_layer_weights_format(call, position, quantized);
    return given->format == format ? 0 : td_format_bytes(format, given->dtype, &given->shape);
}

td_status td_layer_weights_open(td_call *call, size_t position, bool quantized, void *workspace,
                                td_layer_weights *weights) {
    const td_tensor *given = td_input(call, position);
    const td_format format = td_layer_weights_format(call, position, quantized);
    if (given->format != format)
        TD_TRY(
            td_format_pack(call->job, format, given->dtype, &given->shape, given->data, workspace));
    const char *packed = given->format == format ? given->data : workspace;
    const int64_t *sizes = given->shape.sizes, columns = sizes[quantized ? 2 : 1];
    const size_t bytes = td_format_bytes(format, given->dtype, &given->shape) / (size_t)sizes[0];
    const float *biases = td_input(call, TD_LAYER_BIASES)->data;
    for (int64_t i = 0; i < sizes[0]; i++)
        weights[i] =
            (td_layer_weights){.depth = sizes[quantized ? 1 : 2],
                               .columns = columns,
                               .bytes = bytes,
                               .bias = biases + (((2 * i) + (position == TD_LAYER_R)) * columns),
                               .panels = (const float *)(packed + ((size_t)i * bytes))};
    return TD_OK;
}

static void multiply_floats(td_isa isa, const td_layer_product *product,
                            const td_layer_columns *part, void *scratch) {
    const td_layer_weights *weights = product->weights;
    const td_gemm gemm = {.rows = product->rows,
                          .columns = part->end - part->first,
                          .depth = weights->depth,
                          .a = product->a,
                          .a_row_stride = product->a_stride,
                          .a_depth_stride = 1,
                          .b = weights->panels + (part->first * weights->depth),
                          .b_panel_stride = weights->depth * TD_PANEL_WIDTH,
                          .b_is_warm = !product->is_cold,
                          .c = part->c,
                          .c_row_stride = product->c_stride,
                          .epilogue.shift = weights->bias + part->first};
    td_gemm_run_serial(isa, &gemm, scratch);
}

void td_layer_multiply(td_isa isa, const td_layer_product *product, void *scratch) {
    for (int i = 0; i < product->part_count; i++)
        multiply_floats(isa, product, &product->parts[i], scratch);
}
