/* A storage remembers the digest of its elements, so that a weight is hashed once, however many
 * models share it and however often they are saved. The engine only keeps digests; the server
 * computes them (server/models/digest.h).
 *
 * Each tenant has its own memo. Tenants share the weights of --model, and one could otherwise tell
 * from the time of a request what another has done. Any thread. */
#pragma once

#include "compute/core/tensor.h"

typedef struct {
    uint8_t bytes[32];
} td_digest;

/* False if the job's tenant has no memo on the dense tensor. */
bool td_digest_recall(const td_job *job, const td_tensor *tensor, td_digest *digest);

/* Does nothing if there is a memo already, or no memory for one. */
void td_digest_remember(td_job *job, const td_tensor *tensor, const td_digest *digest);

/* For the only holder of a storage, before it writes the elements or frees them. */
void td_digest_forget(td_storage *storage);
