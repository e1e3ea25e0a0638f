#include "compute/core/device_tensor.h"

/* The host reads scalars, sizes and lists of ids while it plans, and folds small tensors. */
#define MOST_FLOAT_BYTES_AT_HOME 256
#define MOST_BYTES_AT_HOME ((size_t)32 << 10)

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

td_status td_tensor_begin_download(td_job *job, const td_tensor *source, td_tensor **tensor) {
    TD_TRY(td_tensor_create(job, source->dtype, &source->shape, tensor));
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

td_layout td_resting_layout(const td_job *job, const td_tensor *tensor) {
    size_t most =
        td_dtype_in(tensor->dtype, TD_FLOATS) ? MOST_FLOAT_BYTES_AT_HOME : MOST_BYTES_AT_HOME;
    return job->stream && td_tensor_bytes(tensor) > most ? TD_ON_DEVICE : tensor->layout;
}
