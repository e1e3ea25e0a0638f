/* The group's job hands the channel's thread one command at a time, and parks until it is done. The
 * communicator is non-blocking, so the thread polls it until NCCL has enqueued each call.
 *
 * Collectives run on a CUDA stream of the channel's own, beside the session's kernels, and are
 * numbered from 1. Three counts follow them:
 *
 *     launched >= completed, which a host function behind each collective advances
 *     launched >= retired, up to which their buffers may be freed
 *
 * While any is not retired, the thread acts as a watchdog. If NCCL reports an error, or none has
 * completed within the group's timeout, it records the failure and then aborts the communicator.
 * The abort lets the CUDA stream go on, so a job that waits for it wakes up and finds the failure.
 * The watchdog makes no CUDA call, which might block behind the very collective that is stuck. */
#include "compute/cuda/nccl/channel.h"

#include "compute/collective/group.h"
#include "compute/cuda/cleanup.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#define NS_PER_MS 1000000
#define WATCH_NS ((uint64_t)5 * NS_PER_MS)
#define SHORTEST_PAUSE_NS 5000
/* A cancelled step that still gets its sums can cast its vote, which keeps the group whole. */
#define STOP_GRACE_NS ((uint64_t)250 * NS_PER_MS)

/* A session that has just ended closes its channel in the background, so the next waits a little.
 */
#define CLAIM_TIMEOUT_NS TD_NS_PER_SECOND
#define CLAIM_RETRY_NS NS_PER_MS

/* What a job has the thread do. It is on the job's stack. */
typedef struct command {
    td_status (*task)(td_channel *channel, const struct command *given);
    td_job *job;
    const char *host;       /* for `load_library` */
    ncclUniqueId *id;       /* `invite` writes it, and `connect_members` reads it */
    td_nccl_buffer *buffer; /* these three are for `launch` */
    td_nccl_call *call;
    const void *context;
    td_status status;
    atomic_bool is_done;
} command;

struct td_channel {
    int device;
    pthread_t thread;
    atomic_bool is_claimed;
    cudaStream_t cuda_stream;
    cudaEvent_t ended, drained; /* recorded after the last launch, and after an abort */
    _Atomic uint64_t completed;

    /* The thread's own. */
    ncclComm_t communicator;
    uint64_t timeout_ns, deadline;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t wake;
    command *command;      /* that the thread has yet to take */
    const td_job *waiting; /* in td_channel_wait; if it is stopped, the deadline is cut short */
    bool is_closing, is_stopping;
    uint64_t launched, retired;
    LIST_HEAD(, td_nccl_buffer) discarded; /* whose collectives are not yet retired */
    td_status failure; /* every command fails with it until the channel is closed */
    td_error cause;
};

static td_channel *channels[TD_MOST_DEVICES];
static pthread_mutex_t channels_lock = PTHREAD_MUTEX_INITIALIZER; /* for creating them */

/* ---- The thread ---- */

static struct timespec time_of(uint64_t nanoseconds) {
    return (struct timespec){(time_t)(nanoseconds / TD_NS_PER_SECOND),
                             (long)(nanoseconds % TD_NS_PER_SECOND)};
}

static void free_buffer(td_nccl_buffer *buffer) {
    td_tensor_release(buffer->tensor);
    td_free(buffer);
}

/* With the lock held. Notes that the collectives up to `number` have ended, and frees the discarded
 * buffers of those that have. */
static void retire(td_channel *channel, uint64_t number) {
    channel->retired = TD_MAX(channel->retired, number);
    td_nccl_buffer *buffer = LIST_FIRST(&channel->discarded);
    while (buffer) {
        td_nccl_buffer *next = LIST_NEXT(buffer, link);
        if (buffer->number <= channel->retired) {
            LIST_REMOVE(buffer, link);
            free_buffer(buffer);
        }
        buffer = next;
    }
}

static td_status drain(const td_channel *channel, td_error *error) {
    TD_CUDA_TRY(error, cudaEventRecord, channel->drained, channel->cuda_stream);
    TD_CUDA_TRY(error, cudaEventSynchronize, channel->drained);
    return TD_OK;
}

/* With the lock held, which it lets go meanwhile. Aborting needs no other member. No graph has
 * captured the communicator, so it need not be revoked first. */
static void disconnect(td_channel *channel) {
    if (!channel->communicator)
        return;
    pthread_mutex_unlock(&channel->lock);
    td_error ignored;
    td_nccl.CommAbort(channel->communicator);
    channel->communicator = NULL;
    drain(channel, &ignored);
    pthread_mutex_lock(&channel->lock);
    channel->completed = channel->launched;
    retire(channel, channel->launched);
}

/* Says whether NCCL is still enqueuing the last call, and fails on its error or at the deadline.
 * `job`, which may be NULL, brings the deadline forward if it has been stopped. */
static td_status poll_communicator(td_channel *channel, const td_job *job, bool *is_busy,
                                   td_error *error) {
    ncclResult_t state = ncclSuccess;
    TD_TRY(td_nccl_check(error, td_nccl.CommGetAsyncError(channel->communicator, &state)));
    TD_TRY(td_nccl_check(error, state));
    *is_busy = state == ncclInProgress;
    td_cleanup_note_activity();
    uint64_t now = td_now();
    if (job && job->stop != TD_OK)
        channel->deadline = TD_MIN(channel->deadline, now + STOP_GRACE_NS);
    if (now > channel->deadline)
        return TD_FAIL(error, TD_UNAVAILABLE,
                       "the other members' GPUs did not answer within the group's timeout");
    return TD_OK;
}

/* Nothing may follow a call, on the communicator or on its stream, until NCCL has enqueued it. */
static td_status await_enqueued(td_channel *channel, td_job *job, ncclResult_t result) {
    TD_TRY(td_nccl_check(&job->error, result));
    bool is_busy = result == ncclInProgress;
    for (uint64_t pause = SHORTEST_PAUSE_NS; is_busy; pause = TD_MIN(2 * pause, NS_PER_MS)) {
        struct timespec time = time_of(pause);
        nanosleep(&time, NULL);
        TD_TRY(poll_communicator(channel, job, &is_busy, &job->error));
    }
    return TD_OK;
}

static td_status load_library(td_channel *channel, const command *given) {
    td_error *error = &given->job->error;
    TD_CUDA_TRY(error, cudaSetDevice, channel->device);
    TD_TRY(td_cuda_ensure_stream(&channel->cuda_stream, error));
    TD_TRY(td_cuda_ensure_event(&channel->ended, error));
    TD_TRY(td_cuda_ensure_event(&channel->drained, error));
    return td_nccl_load(given->host, error);
}

static td_status invite(td_channel *channel, const command *given) {
    (void)channel;
    return td_nccl_check(&given->job->error, td_nccl.GetUniqueId(given->id));
}

static td_status connect_members(td_channel *channel, const command *given) {
    const td_group *group = given->job->group;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    channel->timeout_ns = (uint64_t)group->timeout_ms * NS_PER_MS;
    channel->deadline = td_now() + channel->timeout_ns;
    return await_enqueued(channel, given->job,
                          td_nccl.CommInitRankConfig(&channel->communicator, group->size,
                                                     *given->id, group->rank, &config));
}

/* CUDA does not call this after a fault of the device. The job learns of that from `ended`. */
static void note_completion(void *channel) {
    ((td_channel *)channel)->completed++;
}

static td_status launch(td_channel *channel, const command *given) {
    td_error *error = &given->job->error;
    td_nccl_buffer *buffer = given->buffer;
    pthread_mutex_lock(&channel->lock);
    if (channel->retired == channel->launched)
        channel->deadline = td_now() + channel->timeout_ns;
    buffer->number = ++channel->launched;
    pthread_mutex_unlock(&channel->lock);
    TD_TRY(
        await_enqueued(channel, given->job,
                       given->call(given->context, channel->communicator, channel->cuda_stream)));
    TD_CUDA_TRY(error, cudaEventRecord, channel->ended, channel->cuda_stream);
    TD_CUDA_TRY(error, cudaLaunchHostFunc, channel->cuda_stream, note_completion, channel);
    return TD_OK;
}

/* With the lock held, which it lets go meanwhile. */
static void run_command(td_channel *channel) {
    command *given = channel->command;
    channel->command = NULL;
    if (channel->failure == TD_OK) {
        pthread_mutex_unlock(&channel->lock);
        td_status status = given->task(channel, given);
        pthread_mutex_lock(&channel->lock);
        channel->failure = status;
        if (status != TD_OK)
            channel->cause = given->job->error;
    }
    given->status = channel->failure;
    if (given->status != TD_OK)
        given->job->error = channel->cause;
    td_job_signal(given->job, &given->is_done);
}

/* One turn of the watchdog, with the lock held. Any progress renews the deadline. */
static void watch(td_channel *channel) {
    struct timespec time = time_of(td_now() + WATCH_NS);
    if (pthread_cond_clockwait(&channel->wake, &channel->lock, CLOCK_MONOTONIC, &time) == 0)
        return;
    if (channel->completed > channel->retired)
        channel->deadline = td_now() + channel->timeout_ns;
    retire(channel, channel->completed);
    bool is_busy = false;
    if (channel->retired < channel->launched)
        channel->failure = poll_communicator(channel, channel->waiting, &is_busy, &channel->cause);
}

static void *serve(void *argument) {
    td_channel *channel = argument;
    pthread_mutex_lock(&channel->lock);
    while (channel->is_closing || !channel->is_stopping) {
        if (channel->is_closing) {
            disconnect(channel);
            channel->is_closing = false;
            channel->failure = TD_OK;
        } else if (channel->failure != TD_OK && channel->communicator) {
            disconnect(channel);
        } else if (channel->command) {
            run_command(channel);
        } else if (channel->retired < channel->launched) {
            watch(channel);
        } else {
            pthread_cond_wait(&channel->wake, &channel->lock);
        }
    }
    pthread_mutex_unlock(&channel->lock);
    return NULL;
}

/* ---- The group's side ---- */

/* A failure that a stop has brought about is reported as that stop. */
static td_status outcome(td_job *job, td_status status) {
    if (status != TD_OK)
        TD_TRY(td_job_poll(job));
    return status;
}

static td_status submit(td_channel *channel, command *given) {
    pthread_mutex_lock(&channel->lock);
    channel->command = given;
    pthread_cond_signal(&channel->wake);
    pthread_mutex_unlock(&channel->lock);
    td_job_await(given->job, &given->is_done);
    return outcome(given->job, given->status);
}

static td_status create(int device, td_error *error) {
    td_channel *made = calloc(1, sizeof *made);
    if (!made)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "the system has no memory");
    made->device = device;
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->wake, NULL);
    if (pthread_create(&made->thread, NULL, serve, made) != 0) {
        free(made);
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "cannot start a thread");
    }
    pthread_setname_np(made->thread, "tensord-nccl");
    channels[device] = made;
    return TD_OK;
}

static td_status claim(td_job *job, td_channel **channel) {
    int device = job->stream->device;
    pthread_mutex_lock(&channels_lock);
    td_status status = channels[device] ? TD_OK : create(device, &job->error);
    pthread_mutex_unlock(&channels_lock);
    TD_TRY(status);
    uint64_t deadline = td_now() + CLAIM_TIMEOUT_NS;
    while (atomic_exchange(&channels[device]->is_claimed, true)) {
        if (td_now() >= deadline)
            return TD_FAIL(&job->error, TD_FAILED_PRECONDITION,
                           "another session on cuda:%d is in a group, and a GPU can be in only one",
                           device);
        td_job_park_until(job, td_now() + CLAIM_RETRY_NS);
    }
    *channel = channels[device];
    return TD_OK;
}

td_status td_channel_open(td_job *job, const char *host, td_channel **channel) {
    td_channel *claimed = NULL;
    TD_TRY(claim(job, &claimed));
    td_status status = submit(claimed, &(command){load_library, job, .host = host});
    if (status == TD_OK)
        *channel = claimed;
    else
        td_channel_close(claimed);
    return status;
}

td_status td_channel_invite(td_job *job, td_channel *channel, ncclUniqueId *id) {
    return submit(channel, &(command){invite, job, .id = id});
}

td_status td_channel_connect(td_job *job, td_channel *channel, ncclUniqueId id) {
    return submit(channel, &(command){connect_members, job, .id = &id});
}

td_status td_channel_launch(td_job *job, td_channel *channel, td_nccl_buffer *buffer,
                            td_nccl_call *call, const void *context) {
    const td_cuda_stream *stream = td_cuda_stream_of(job);
    TD_TRY(td_cuda_enter(job));
    TD_CUDA_TRY(&job->error, cudaEventRecord, stream->mark, stream->work);
    TD_CUDA_TRY(&job->error, cudaStreamWaitEvent, channel->cuda_stream, stream->mark,
                cudaEventWaitDefault);
    return submit(channel,
                  &(command){launch, job, .buffer = buffer, .call = call, .context = context});
}

td_status td_channel_wait(td_job *job, td_channel *channel) {
    TD_TRY(td_cuda_enter(job));
    pthread_mutex_lock(&channel->lock);
    channel->waiting = job;
    pthread_mutex_unlock(&channel->lock);
    td_status status = td_cuda_await_event(job, channel->ended);
    pthread_mutex_lock(&channel->lock);
    channel->waiting = NULL;
    if (status == TD_OK && channel->failure != TD_OK) {
        status = channel->failure;
        job->error = channel->cause;
    }
    if (status == TD_OK)
        retire(channel, channel->launched);
    pthread_mutex_unlock(&channel->lock);
    return outcome(job, status);
}

void td_channel_discard(td_channel *channel, td_nccl_buffer *buffer) {
    pthread_mutex_lock(&channel->lock);
    if (buffer->number <= channel->retired)
        free_buffer(buffer);
    else
        LIST_INSERT_HEAD(&channel->discarded, buffer, link);
    pthread_mutex_unlock(&channel->lock);
}

/* The next group may claim it at once, since the thread disconnects before it takes a command. */
void td_channel_close(td_channel *channel) {
    pthread_mutex_lock(&channel->lock);
    channel->is_closing = true;
    pthread_cond_signal(&channel->wake);
    pthread_mutex_unlock(&channel->lock);
    channel->is_claimed = false;
}

void td_channels_stop(void) {
    for (int device = 0; device < TD_MOST_DEVICES; device++) {
        td_channel *channel = channels[device];
        if (!channel)
            continue;
        pthread_mutex_lock(&channel->lock);
        channel->is_stopping = true;
        pthread_cond_signal(&channel->wake);
        pthread_mutex_unlock(&channel->lock);
        pthread_join(channel->thread, NULL);
    }
}
