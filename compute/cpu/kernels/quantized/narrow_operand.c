#include "compute/cpu/kernels/quantized/narrow_operand.h"

#include "compute/core/rounding.h"
#include "compute/core/word_panels.h"
#include "compute/cpu/vector/convert.h"

td_format td_narrow_format(const td_narrow_layout *layout, int which, const td_tensor *tensor) {
    const bool is_first = layout->column_axis == 0;
    if (which != TD_WEIGHT_CODES && layout->block_size == 0)
        return TD_PLAIN;
    if (tensor->dtype == TD_FLOAT32)
        return is_first ? TD_PANELS_FIRST : TD_PANELS_LAST;
    if (tensor->dtype == TD_FLOAT16)
        return is_first ? TD_HALF_PANELS_FIRST : TD_HALF_PANELS_LAST;
    if (layout->bits && tensor->shape.rank > 2)
        return TD_WORD_PANELS_ROWS;
    return is_first ? TD_WORD_PANELS_FIRST : TD_WORD_PANELS_LAST;
}

static size_t room_for(const td_narrow_layout *layout, int which, const td_tensor *tensor) {
    if (!tensor || tensor->format != TD_PLAIN)
        return 0;
    td_format format = td_narrow_format(layout, which, tensor);
    if (format == TD_PLAIN)
        return (size_t)td_round_up(td_tensor_count(tensor), TD_PANEL_WIDTH) * sizeof(float);
    return (size_t)td_round_up((int64_t)td_format_bytes(format, tensor->dtype, &tensor->shape),
                               TD_ALIGNMENT);
}

size_t td_narrow_workspace(const td_narrow_layout *layout,
                           const td_tensor *const tensors[TD_WEIGHT_INPUTS]) {
    size_t bytes = 0;
    for (int which = 0; which < TD_WEIGHT_INPUTS; which++)
        bytes += room_for(layout, which, tensors[which]);
    return bytes;
}

/* One parameter, or one for each column, as a matrix with one row. */
static td_panels one_row(td_job *job, const td_tensor *tensor, float *row) {
    const int64_t count = td_tensor_count(tensor);
    td_vector_convert(td_job_isa(job))
        ->convert(row, TD_FLOAT32, tensor->data, tensor->dtype, (size_t)count);
    for (int64_t i = count; i % TD_PANEL_WIDTH != 0; i++)
        row[i] = row[0];
    return (td_panels){row, TD_FLOAT32, 32, count > 1 ? TD_PANEL_WIDTH * sizeof *row : 0};
}

static td_status find_panels(td_job *job, const td_narrow_layout *layout, int which,
                             const td_tensor *tensor, void *room, td_panels *panels) {
    const td_format format = td_narrow_format(layout, which, tensor);
    if (format == TD_PLAIN) {
        *panels = one_row(job, tensor, room);
        return TD_OK;
    }
    const td_dtype dtype = tensor->dtype;
    const int64_t count = td_divide_up(tensor->shape.sizes[layout->column_axis], TD_PANEL_WIDTH);
    *panels = (td_panels){tensor->format == format ? tensor->data : room, dtype,
                          layout->bits && dtype == TD_UINT8 ? layout->bits : td_dtype_bits(dtype),
                          (int64_t)td_format_bytes(format, dtype, &tensor->shape) / count};
    if (tensor->format == format)
        return TD_OK;
    return td_format_pack(job, format, dtype, &tensor->shape, tensor->data, room);
}

/* Packing adds half their range to signed codes, and so to zero points that are packed too. */
static float zero_point_offset(const td_narrow_layout *layout, const td_narrow *narrow) {
    const td_panels *codes = &narrow->elements, *zero_points = &narrow->zero_points;
    const bool is_offset = layout->bits
                               ? !zero_points->data
                               : td_word_signs(codes->dtype) && !td_word_signs(zero_points->dtype);
    return is_offset ? (float)(1 << (codes->bits - 1)) : 0;
}

td_status td_narrow_of(td_job *job, const td_narrow_layout *layout,
                       const td_tensor *const tensors[TD_WEIGHT_INPUTS], void *workspace,
                       td_narrow *narrow) {
    *narrow = (td_narrow){.block_size = layout->block_size ? layout->block_size : TD_MAX_ELEMENTS};
    td_panels *const matrices[] = {&narrow->elements, &narrow->scales, &narrow->zero_points};
    char *room = workspace;
    for (int which = 0; which < TD_WEIGHT_INPUTS; which++) {
        if (tensors[which])
            TD_TRY(find_panels(job, layout, which, tensors[which], room, matrices[which]));
        room += room_for(layout, which, tensors[which]);
    }
    narrow->offset = zero_point_offset(layout, narrow);
    return TD_OK;
}
