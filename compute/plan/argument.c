#include "compute/plan/argument.h"

#include "compute/graph/builder/driver.h"

uint64_t td_argument_hash(td_argument argument, uint64_t so_far) {
    const td_tensor *tensor = argument.tensor;
    int64_t words[4 + TD_MAX_RANK + TD_MAX_LEVELS] = {-1};
    size_t count = 1;
    if (tensor) {
        words[0] = tensor->kind;
        words[count++] = tensor->dtype;
        words[count++] = tensor->height;
        words[count++] = tensor->shape.rank;
        for (int axis = 0; axis < tensor->shape.rank; axis++)
            words[count++] = tensor->shape.sizes[axis];
        for (int level = 0; level < tensor->levels; level++)
            words[count++] = (int64_t)td_tensor_offsets(tensor, level).count;
    }
    so_far = td_hash(words, count * sizeof *words, so_far);
    return tensor && argument.as_constant ? td_hash(tensor->data, td_tensor_bytes(tensor), so_far)
                                          : so_far;
}

td_value *td_argument_emit(td_builder *builder, td_argument argument) {
    const td_tensor *tensor = argument.tensor;
    if (!tensor)
        return NULL;
    if (argument.as_constant)
        return td_constant_data(builder, tensor->dtype, tensor->shape, tensor->data);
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
