#include "compute/collective/window.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define GRANULE ((size_t)1 << 20)

/* It shrinks once so many rounds in a row have used under a quarter of it. A round lasts until no
 * transfer is under way. */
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
static td_status resize(td_window *window, size_t bytes, td_error *error) {
    td_account *account = td_block_account(window);
    size_t added = bytes - TD_MIN(bytes, window->bytes);
    TD_TRY(td_account_charge(account, added, error));
    void *elements =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, window->file, TD_HEADERS_BYTES);
    if (elements == MAP_FAILED || ftruncate(window->file, (off_t)(TD_HEADERS_BYTES + bytes)) != 0) {
        td_status status = lacks_memory(error);
        if (elements != MAP_FAILED)
            munmap(elements, bytes);
        td_account_refund(account, added);
        return status;
    }
    if (window->elements)
        munmap(window->elements, window->bytes);
    td_account_refund(account, window->bytes + added - bytes);
    window->elements = elements;
    window->bytes = bytes;
    return TD_OK;
}

static td_status reserve(td_job *job, td_transfer *transfer) {
    td_window *window = (td_window *)transfer->mover;
    size_t end = window->used + round_up(transfer->room, TD_ALIGNMENT);
    if (end > window->bytes)
        TD_TRY(resize(window, round_up(end, GRANULE), &job->error));
    transfer->offset = window->used;
    window->used = end;
    window->holders++;
    return TD_OK;
}

static char *buffer_of(const td_transfer *transfer) {
    return ((td_window *)transfer->mover)->elements + transfer->offset;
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
    td_window *window = (td_window *)transfer->mover;
    if (--window->holders > 0)
        return;
    bool is_slack = window->bytes > GRANULE && window->used < window->bytes / 4;
    window->slack_rounds = is_slack ? window->slack_rounds + 1 : 0;
    window->used = 0;
    td_error unheard;
    if (window->slack_rounds >= SLACK_ROUNDS && resize(window, GRANULE, &unheard) == TD_OK)
        window->slack_rounds = 0;
}

static void destroy(td_mover *mover) {
    td_window *window = (td_window *)mover;
    if (window->headers)
        munmap((void *)window->headers, TD_HEADERS_BYTES);
    if (window->elements)
        munmap(window->elements, window->bytes);
    if (window->file >= 0)
        close(window->file);
    td_account_refund(td_block_account(window), window->bytes);
    td_free(window);
}

static td_status map(td_window *window, td_error *error) {
    if (window->file < 0)
        return lacks_memory(error);
    void *headers = mmap(NULL, TD_HEADERS_BYTES, PROT_READ, MAP_SHARED, window->file, 0);
    if (headers == MAP_FAILED)
        return lacks_memory(error);
    window->headers = headers;
    return resize(window, GRANULE, error);
}

td_status td_window_create(td_job *job, td_window **window) {
    td_window *made = td_alloc(job->account, sizeof *made, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (td_window){{reserve, put, get, .release = release, .destroy = destroy},
                        memfd_create("tensord-window", MFD_CLOEXEC)};
    td_status status = map(made, &job->error);
    if (status == TD_OK)
        *window = made;
    else
        destroy(&made->mover);
    return status;
}
