/* SHA-256 digests, by which published versions and checkpoints name a weight. The hash must resist
 * collisions, since clients choose the bytes. Any job, or where none is taken, any thread. */
#pragma once

#include "compute/core/digest_memo.h"

/* In lowercase hexadecimal, as sha256sum prints it. */
typedef struct {
    char text[(2 * sizeof(td_digest)) + 1];
} td_digest_string;

td_digest_string td_digest_text(const td_digest *digest);

/* False unless the text is one that td_digest_text gives. */
bool td_digest_parse(const char *text, td_digest *digest);

/* It does not yield, so a job gives it only a few bytes, or calls it through td_job_block. */
TD_MUST_USE td_status td_digest_of_bytes(const void *data, size_t bytes, td_digest *digest,
                                         td_error *error);

/* Of a dense tensor's elements in row-major order, whatever its format and placement. The storage
 * remembers it, so only the first call unpacks and hashes them. */
TD_MUST_USE td_status td_digest_of_tensor(td_job *job, td_tensor *tensor, td_digest *digest);
