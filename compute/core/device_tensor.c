#include "compute/core/device_tensor.h"

/* Tensors up to these sizes are kept on the host, which reads scalars, sizes and lists of ids while
 * it plans, and folds small constants. */
#define MOST_FLOAT_BYTES_ON_HOST 256
#define MOST_BYTES_ON_HOST ((size_t)32 << 10)
/* Finding the range of more integers would take longer than the wait that it may save. */
#define MOST_SCANNED ((int64_t)1 << 18)

td_status td_storage_allocate_on_device(td_job *job, td_storage *storage, const void *contents) {
    if (storage->bytes == 0)
        return TD_OK;
    td_account *account = td_block_account(storage);
    TD_TRY(td_account_charge(account, storage->bytes, &job->error));
    td_status status =
        job->stream->module->allocate(job, storage->bytes, contents, &storage->on_device);
    if (status != TD_OK)
        td_account_refund(account, storage->bytes);
    return status;
}

void td_storage_free_on_device(td_storage *storage) {
    storage->on_device->stream->module->free(storage->on_device);
    td_account_refund(td_block_account(storage), storage->bytes);
}

td_status td_device_create_bytes(td_job *job, size_t bytes, td_tensor **tensor) {
    td_tensor type = {
        .dtype = TD_UINT8, .placement = TD_ON_DEVICE, .shape = TD_SHAPE((int64_t)bytes)};
    if (bytes > TD_MAX_ELEMENTS)
        return TD_FAIL(&job->error, TD_RESOURCE_EXHAUSTED, "no GPU has %zu bytes", bytes);
    return td_tensor_create_like(job, &type, tensor);
}

void td_tensor_note_range(td_tensor *tensor, const td_tensor *source) {
    enum { PART = 256 };
    int64_t count = td_tensor_count(source), size = (int64_t)td_dtype_size(source->dtype);
    if (!td_dtype_in(source->dtype, TD_INTEGERS) || count == 0 || count > MOST_SCANNED)
        return;
    td_integer_range range = {true, INT64_MAX, INT64_MIN};
    for (int64_t first = 0; first < count; first += PART) {
        int64_t values[PART], length = TD_MIN(count - first, PART);
        td_convert(values, TD_INT64, (const char *)source->data + (first * size), source->dtype,
                   (size_t)length);
        for (int64_t i = 0; i < length; i++) {
            range.least = TD_MIN(range.least, values[i]);
            range.most = TD_MAX(range.most, values[i]);
        }
    }
    tensor->storage->on_device->range = range;
}

td_status td_tensor_begin_download(td_job *job, const td_tensor *source, td_tensor **tensor) {
    td_tensor type = {.dtype = source->dtype, .format = source->format, .shape = source->shape};
    TD_TRY(td_tensor_create_like(job, &type, tensor));
    td_tensor_share_offsets(*tensor, source, source->levels);
    return job->stream->module->download(job, (*tensor)->data, source->data,
                                         td_tensor_bytes(source));
}

td_status td_tensor_download(td_job *job, const td_tensor *source, td_tensor **tensor) {
    *tensor = NULL;
    td_status status = td_tensor_begin_download(job, source, tensor);
    td_status waited = job->stream->module->wait(job);
    status = status == TD_OK ? waited : status;
    if (status != TD_OK)
        td_tensors_release(tensor, 1);
    return status;
}

td_placement td_resting_placement(const td_job *job, const td_tensor *tensor) {
    size_t most =
        td_dtype_in(tensor->dtype, TD_FLOATS) ? MOST_FLOAT_BYTES_ON_HOST : MOST_BYTES_ON_HOST;
    return job->stream && td_tensor_bytes(tensor) > most ? TD_ON_DEVICE : tensor->placement;
}
