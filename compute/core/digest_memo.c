/* A storage's memos are a list. While the storage is shared, that only grows, at its head, so it is
 * read with no lock. A memo's tenant is the one that it is charged to. */
#include "compute/core/digest_memo.h"

#include "protocol/base/account.h"

typedef struct td_digest_memo {
    struct td_digest_memo *next;
    td_digest digest;
} td_digest_memo;

/* A memo says nothing about a tensor that is only a part of its storage. */
static bool fills_storage(const td_tensor *tensor) {
    size_t bytes = td_format_bytes(tensor->format, tensor->dtype, &tensor->shape);
    return tensor->storage && bytes == tensor->storage->bytes;
}

bool td_digest_recall(const td_job *job, const td_tensor *tensor, td_digest *digest) {
    if (!fills_storage(tensor))
        return false;
    for (const td_digest_memo *memo = tensor->storage->digests; memo; memo = memo->next)
        if (td_block_account(memo) == td_account_tenant(job->account)) {
            *digest = memo->digest;
            return true;
        }
    return false;
}

void td_digest_remember(td_job *job, const td_tensor *tensor, const td_digest *digest) {
    td_digest known;
    if (!fills_storage(tensor) || td_digest_recall(job, tensor, &known))
        return;
    td_error ignored;
    td_digest_memo *memo = td_alloc(td_account_tenant(job->account), sizeof *memo, &ignored);
    if (!memo)
        return;
    *memo = (td_digest_memo){.next = tensor->storage->digests, .digest = *digest};
    while (!atomic_compare_exchange_weak(&tensor->storage->digests, &memo->next, memo))
        continue;
}

void td_digest_forget(td_storage *storage) {
    for (td_digest_memo *first; (first = storage->digests);) {
        storage->digests = first->next;
        td_free(first);
    }
}
