/* The part of tensors that deals with a GPU's memory. The job has a stream, and the
 * rules for threads are those of device.h. */
#pragma once

#include "compute/core/device.h"

/* Gives a new storage its `bytes` on the device, filled from the host unless `contents` is NULL.
 * They are charged to the same account as the storage itself. */
TD_MUST_USE td_status td_storage_allocate_on_device(td_job *job, td_storage *storage,
                                                    const void *contents);
void td_storage_free_on_device(td_storage *storage);

/* A uint8 tensor on the device, to work in. */
TD_MUST_USE td_status td_device_create_bytes(td_job *job, size_t bytes, td_tensor **tensor);

/* Gives a tensor that was just uploaded from `source` the range of its elements, if they are
 * integers and not too many. */
void td_tensor_note_range(td_tensor *tensor, const td_tensor *source);

/* A host tensor like `source`, whose elements are there after the stream's next `wait`. That must
 * come, whatever the status, before `*tensor` is released; it may be set also on failure. */
TD_MUST_USE td_status td_tensor_begin_download(td_job *job, const td_tensor *source,
                                               td_tensor **tensor);
TD_MUST_USE td_status td_tensor_download(td_job *job, const td_tensor *source, td_tensor **tensor);
