/* Quotas count the bytes of live blocks, but the pages around them are resident too. So the
 * allocator also counts pages, as the process's footprint (protocol/base/footprint.h), and refuses
 * them past a limit. This file divides up the promised bound to find that limit:
 *
 *     the bound   +--------------------------------------------------------------
 *                 | the executable, its libraries and stacks: PROGRAM_BYTES
 *                 | each thread's scratch memory
 *     the limit   +-- nothing more is allocated
 *                 | reading requests and sending replies: ANSWERS_BYTES
 *                 +-- the `admission` account is refused
 *                 | new connections and sessions: ADMISSION_BYTES + --memory / 20
 *                 +-- the server's account, which is the tenants' work, is refused
 *                 | holes between blocks, and pages kept for reuse: LEAST_SLACK or more
 *                 | live blocks: --memory
 *     0           +--------------------------------------------------------------
 *
 * Each account has a margin, which is how far below the limit it is refused. So as the process
 * fills, work fails first, while clients can still connect. Those who are connected can be heard
 * and answered to the last, so that they can free memory.
 *
 * Freed pages are kept for reuse. After any work, a timer starts a job each second that returns to
 * the system those that have lain unused. It stops when none are left, so an idle server sleeps. */
#include "server/host/residency.h"

#include "protocol/base/account.h"

#include <malloc.h>

#define MEBIBYTE ((size_t)1 << 20)

#define LARGEST_MEMORY (SIZE_MAX / 2) /* so that no sum below overflows */

/* The 100 MB have two parts. */
#define PROGRAM_BYTES (23 * MEBIBYTE) /* the executable, its libraries and its threads' stacks */
#define COUNTED_BYTES (72 * MEBIBYTE) /* pages that the allocator counts, and threads' scratch */

#define ADMISSION_BYTES (16 * MEBIBYTE)
#define ANSWERS_BYTES (16 * MEBIBYTE)

/* The least room that work has for holes, beyond --memory, however many threads there are. */
#define LEAST_SLACK (16 * MEBIBYTE)

#define MALLOC_MAPS_FROM (128 << 10)
#define TRIM_INTERVAL_MS 1000

/* The libraries still use malloc. By default each thread's arena would keep up to 64 MB that was
 * freed, and any number of small chunks, out of the reach of malloc_trim. */
static void keep_malloc_from_hoarding(void) {
    mallopt(M_MMAP_THRESHOLD, MALLOC_MAPS_FROM);
    mallopt(M_MXFAST, 0);
}

/* Of the promised quarter above --memory, work gets a fifth of --memory and leaves a twentieth. */
static size_t margin_of_work(size_t memory) {
    return (memory / 20) + ADMISSION_BYTES + ANSWERS_BYTES;
}

/* The bound, less PROGRAM_BYTES. */
static size_t promised_bytes(size_t memory) {
    return memory + (memory / 4) + COUNTED_BYTES;
}

/* With a lower limit, work could not use its --memory. */
static size_t least_limit(size_t memory) {
    return memory + LEAST_SLACK + margin_of_work(memory);
}

size_t td_residency_most_threads(size_t memory) {
    memory = TD_MIN(memory, LARGEST_MEMORY);
    size_t scratches = (promised_bytes(memory) - least_limit(memory)) / TD_SCRATCH_BYTES;
    return scratches - 1; /* One is the loop's. */
}

size_t td_residency_limit(const td_config *config) {
    size_t memory = TD_MIN(config->memory, LARGEST_MEMORY);
    size_t most = promised_bytes(memory);
    /* Stay within the host's memory too, or holes and kept pages could get the process killed. An
     * operator who sets --memory above the host's is taken to rely on swap. */
    if (memory < config->host_memory)
        most = TD_MIN(most, config->host_memory - TD_MIN(config->host_memory, PROGRAM_BYTES));
    size_t scratch = (config->threads + 1) * TD_SCRATCH_BYTES;
    return TD_MAX(most, least_limit(memory) + scratch) - scratch;
}

td_status td_residency_start(td_residency *residency, uv_loop_t *loop, const td_config *config,
                             td_account *work, td_error *error) {
    uv_timer_init(loop, &residency->timer);
    residency->timer.data = residency;
    residency->admission = td_account_create("--memory", TD_UNLIMITED, NULL);
    if (!work || !residency->admission)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "the system has no memory");
    td_footprint_limit_process(td_residency_limit(config));
    td_account_set_margin(work, margin_of_work(TD_MIN(config->memory, LARGEST_MEMORY)));
    td_account_set_margin(residency->admission, ANSWERS_BYTES);
    residency->unauthenticated_bytes = (config->memory / 10) + LEAST_SLACK;
    keep_malloc_from_hoarding();
    return TD_OK;
}

static td_residency *owner_of(td_job *job) {
    return (td_residency *)((char *)job - offsetof(td_residency, trimming));
}

static td_status trim(td_job *job) {
    owner_of(job)->has_unused_pages = td_memory_trim();
    malloc_trim(0); /* for what the libraries have freed */
    return TD_OK;
}

static void on_trimmed(td_job *job, td_status status) {
    (void)status; /* If it could not start, the next will. */
    owner_of(job)->is_trimming = false;
}

static void on_tick(uv_timer_t *timer) {
    td_residency *residency = timer->data;
    if (residency->is_trimming)
        return;
    if (!residency->worked_since_trim && !residency->has_unused_pages) {
        uv_timer_stop(timer);
        return;
    }
    residency->worked_since_trim = false;
    residency->is_trimming = true;
    td_job_init(&residency->trimming, residency->pool, NULL);
    td_job_submit(&residency->trimming, trim, on_trimmed);
}

void td_residency_note_work(td_residency *residency, td_pool *pool) {
    residency->worked_since_trim = true;
    residency->pool = pool;
    if (!uv_is_active((uv_handle_t *)&residency->timer))
        uv_timer_start(&residency->timer, on_tick, TRIM_INTERVAL_MS, TRIM_INTERVAL_MS);
}

void td_residency_stop(td_residency *residency) {
    while (residency->is_trimming)
        uv_sleep(1);
    uv_close((uv_handle_t *)&residency->timer, NULL);
    td_account_release(residency->admission);
}
