#include "compute/plan/argument.h"

#include "compute/graph/builder/driver.h"

#define MOST_COPIED_BYTES 256

/* A plan retains any other constant, so no new tensor can come to lie at the address in its key. */
static bool is_copied(const td_tensor *constant) {
    return td_host_can_read(constant) && td_tensor_bytes(constant) <= MOST_COPIED_BYTES;
}

static void add_constant_to_key(td_key_writer *writer, const td_tensor *constant) {
    td_key_add(writer, constant->format);
    td_key_add(writer, constant->placement);
    if (is_copied(constant))
        td_key_add_bytes(writer, constant->data, td_tensor_bytes(constant));
    else
        td_key_add(writer, (uintptr_t)constant->data);
}

void td_key_add_argument(td_key_writer *writer, td_argument argument) {
    const td_tensor *tensor = argument.tensor;
    td_key_add(writer, tensor ? tensor->kind + 1 : 0);
    if (!tensor)
        return;
    td_key_add(writer, tensor->dtype);
    td_key_add_shape(writer, &tensor->shape);
    if (tensor->kind == TD_ROW_SPARSE)
        td_key_add(writer, (uint64_t)tensor->height);
    td_key_add(writer, (uint64_t)tensor->levels);
    for (int level = 0; level < tensor->levels; level++)
        td_key_add(writer, td_tensor_offsets(tensor, level).count);
    td_key_add(writer, argument.as_constant);
    if (argument.as_constant)
        add_constant_to_key(writer, tensor);
}

td_value *td_argument_emit(td_builder *builder, td_argument argument) {
    const td_tensor *tensor = argument.tensor;
    if (!tensor)
        return NULL;
    if (argument.as_constant)
        return is_copied(tensor)
                   ? td_constant_data(builder, tensor->dtype, tensor->shape, tensor->data)
                   : td_constant(builder, argument.tensor);
    td_tensor type = {.kind = tensor->kind == TD_ROW_SPARSE ? TD_DENSE : tensor->kind,
                      .dtype = tensor->dtype,
                      .shape = tensor->shape,
                      .lod = tensor->lod,
                      .levels = tensor->levels};
    td_value *value = td_parameter(builder, &type);
    if (tensor->kind != TD_ROW_SPARSE)
        return value;
    return td_from_rows(builder, td_parameter(builder, tensor->rows), value, tensor->height);
}

td_status td_argument_bind(td_job *job, td_argument argument, td_tensor **inputs, size_t *count) {
    td_tensor *tensor = argument.tensor;
    if (!tensor || argument.as_constant)
        return TD_OK;
    if (tensor->kind == TD_ROW_SPARSE) {
        TD_TRY(td_tensor_view(job, tensor, &tensor->shape, &inputs[*count]));
        ++*count;
        tensor = tensor->rows;
    }
    inputs[(*count)++] = td_tensor_retain(tensor);
    return TD_OK;
}

td_shape td_dense_shape(const td_tensor *tensor) {
    td_shape shape = tensor->shape;
    if (tensor->kind == TD_ROW_SPARSE)
        shape.sizes[0] = tensor->height;
    return shape;
}
