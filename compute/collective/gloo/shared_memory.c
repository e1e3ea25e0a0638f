/* Transfers take their buffers one after another, and the memory grows to fit them. It is reused
 * from its start whenever none is under way, which ends a round. */
#include "compute/collective/gloo/shared_memory.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define GRANULE ((size_t)1 << 20)

/* It shrinks once so many rounds in a row have used under a quarter of it. */
#define SLACK_ROUNDS 256

_Static_assert(TD_HEADERS_BYTES % 65536 == 0, "the elements are mapped from a page's start");

static size_t round_up(size_t bytes, size_t unit) {
    return (bytes + unit - 1) / unit * unit;
}

static td_status lacks_memory(td_error *error) {
    return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "no shared memory for a collective: %s",
                   strerrordesc_np(errno));
}

/* The elements may come to lie at another address. */
static td_status resize(td_shm *shm, size_t bytes, td_error *error) {
    td_account *account = td_block_account(shm);
    size_t added = bytes - TD_MIN(bytes, shm->bytes);
    TD_TRY(td_account_charge(account, added, error));
    void *elements =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, shm->file, TD_HEADERS_BYTES);
    if (elements == MAP_FAILED || ftruncate(shm->file, (off_t)(TD_HEADERS_BYTES + bytes)) != 0) {
        td_status status = lacks_memory(error);
        if (elements != MAP_FAILED)
            munmap(elements, bytes);
        td_account_refund(account, added);
        return status;
    }
    if (shm->elements)
        munmap(shm->elements, shm->bytes);
    td_account_refund(account, shm->bytes + added - bytes);
    shm->elements = elements;
    shm->bytes = bytes;
    return TD_OK;
}

static td_status reserve(td_job *job, td_transfer *transfer) {
    td_shm *shm = (td_shm *)transfer->transport;
    size_t end = shm->used + round_up(transfer->room, TD_ALIGNMENT);
    if (end > shm->bytes)
        TD_TRY(resize(shm, round_up(end, GRANULE), &job->error));
    transfer->offset = shm->used;
    shm->used = end;
    shm->transfers++;
    return TD_OK;
}

static char *buffer_of(const td_transfer *transfer) {
    return ((td_shm *)transfer->transport)->elements + transfer->offset;
}

static td_status put(td_job *job, const td_transfer *transfer, size_t offset, const void *from,
                     size_t bytes) {
    return td_parallel_copy(job, buffer_of(transfer) + offset, from, bytes);
}

static td_status get(td_job *job, const td_transfer *transfer, size_t offset, void *to,
                     size_t bytes) {
    return td_parallel_copy(job, to, buffer_of(transfer) + offset, bytes);
}

static void release(td_transfer *transfer) {
    td_shm *shm = (td_shm *)transfer->transport;
    if (--shm->transfers > 0)
        return;
    bool is_slack = shm->bytes > GRANULE && shm->used < shm->bytes / 4;
    shm->slack_rounds = is_slack ? shm->slack_rounds + 1 : 0;
    shm->used = 0;
    td_error ignored;
    if (shm->slack_rounds >= SLACK_ROUNDS && resize(shm, GRANULE, &ignored) == TD_OK)
        shm->slack_rounds = 0;
}

static void destroy(td_group_transport *transport) {
    td_shm *shm = (td_shm *)transport;
    if (shm->headers)
        munmap((void *)shm->headers, TD_HEADERS_BYTES);
    if (shm->elements)
        munmap(shm->elements, shm->bytes);
    if (shm->file >= 0)
        close(shm->file);
    td_account_refund(td_block_account(shm), shm->bytes);
    td_free(shm);
}

static td_status map(td_shm *shm, td_error *error) {
    if (shm->file < 0)
        return lacks_memory(error);
    void *headers = mmap(NULL, TD_HEADERS_BYTES, PROT_READ, MAP_SHARED, shm->file, 0);
    if (headers == MAP_FAILED)
        return lacks_memory(error);
    shm->headers = headers;
    return resize(shm, GRANULE, error);
}

td_status td_shm_create(td_job *job, td_shm **shm) {
    td_shm *made = td_alloc(job->account, sizeof *made, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (td_shm){.transport = {.reserve = reserve,
                                   .put = put,
                                   .get = get,
                                   .release = release,
                                   .destroy = destroy},
                     .file = memfd_create("tensord-collectives", MFD_CLOEXEC)};
    td_status status = map(made, &job->error);
    if (status == TD_OK)
        *shm = made;
    else
        destroy(&made->transport);
    return status;
}
