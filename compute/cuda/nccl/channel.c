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

/* A session that has just ended is emptied in the background, and its successor may be quicker. */
#define CLAIM_PATIENCE_NS ((uint64_t)TD_NS_PER_SECOND)

/* What a job has the thread do. It is on the job's stack. */
typedef struct order {
    td_status (*task)(td_channel *channel, const struct order *order);
    td_job *job;
    td_nccl_call *call;
    const void *input;
    void *output;
    td_status status;
    atomic_bool is_done;
} order;

struct td_channel {
    int device;
    pthread_t thread;
    bool is_claimed; /* under `channels_lock` */
    cudaStream_t cuda_stream;
    cudaEvent_t ended, drained; /* on the cuda_stream: after the last launch, and after an abort */
    _Atomic uint64_t passed;    /* how many launches the cuda_stream has got past */

    /* The thread's own. */
    ncclComm_t communicator;
    uint64_t timeout_ns, deadline;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t bell;
    order *order;
    const td_job *waiting;
    bool is_closing, is_stopping;
    uint64_t launched, settled; /* those up to `settled` are known to have left their parcels */
    td_parcel *discarded;
    td_status failure;
    td_error cause;
};

static td_channel *channels[TD_MOST_DEVICES];
static pthread_mutex_t channels_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t channel_closed = PTHREAD_COND_INITIALIZER;

/* ---- The thread ---- */

static struct timespec time_of(uint64_t nanoseconds) {
    return (struct timespec){(time_t)(nanoseconds / TD_NS_PER_SECOND),
                             (long)(nanoseconds % TD_NS_PER_SECOND)};
}

static void free_parcel(td_parcel *parcel) {
    td_tensor_release(parcel->buffer);
    td_free(parcel);
}

/* With the lock held. */
static void settle(td_channel *channel, uint64_t number) {
    channel->settled = TD_MAX(channel->settled, number);
    for (td_parcel **link = &channel->discarded; *link;) {
        td_parcel *parcel = *link;
        if (parcel->number > channel->settled) {
            link = &parcel->next;
            continue;
        }
        *link = parcel->next;
        free_parcel(parcel);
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
    td_error unheard;
    td_nccl.CommAbort(channel->communicator);
    channel->communicator = NULL;
    drain(channel, &unheard);
    pthread_mutex_lock(&channel->lock);
    channel->passed = channel->launched;
    settle(channel, channel->launched);
}

/* Says whether NCCL is still at work on the last call. `job` is one that may be stopped, or NULL.
 */
static td_status inspect(td_channel *channel, const td_job *job, bool *is_busy, td_error *error) {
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

/* Nothing may follow a call, on the communicator or on its stream, until NCCL is through with it.
 */
static td_status see_through(td_channel *channel, td_job *job, ncclResult_t result) {
    TD_TRY(td_nccl_check(&job->error, result));
    bool is_busy = result == ncclInProgress;
    for (uint64_t pause = SHORTEST_PAUSE_NS; is_busy; pause = TD_MIN(2 * pause, NS_PER_MS)) {
        struct timespec time = time_of(pause);
        nanosleep(&time, NULL);
        TD_TRY(inspect(channel, job, &is_busy, &job->error));
    }
    return TD_OK;
}

static td_status prepare(td_channel *channel, const order *given) {
    td_error *error = &given->job->error;
    TD_CUDA_TRY(error, cudaSetDevice, channel->device);
    TD_TRY(td_cuda_ensure_stream(&channel->cuda_stream, error));
    TD_TRY(td_cuda_ensure_event(&channel->ended, error));
    TD_TRY(td_cuda_ensure_event(&channel->drained, error));
    return td_nccl_load(given->input, error);
}

static td_status invite(td_channel *channel, const order *given) {
    (void)channel;
    return td_nccl_check(&given->job->error, td_nccl.GetUniqueId(given->output));
}

static td_status connect_members(td_channel *channel, const order *given) {
    const td_group *group = given->job->group;
    const ncclUniqueId *id = given->input;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    channel->timeout_ns = (uint64_t)group->timeout_ms * NS_PER_MS;
    channel->deadline = td_now() + channel->timeout_ns;
    return see_through(
        channel, given->job,
        td_nccl.CommInitRankConfig(&channel->communicator, group->size, *id, group->rank, &config));
}

/* It does not run after a fault of the device, which `ended` tells the job of. */
static void note_passing(void *channel) {
    ((td_channel *)channel)->passed++;
}

static td_status launch(td_channel *channel, const order *given) {
    td_error *error = &given->job->error;
    td_parcel *parcel = given->output;
    pthread_mutex_lock(&channel->lock);
    if (channel->settled == channel->launched)
        channel->deadline = td_now() + channel->timeout_ns;
    parcel->number = ++channel->launched;
    pthread_mutex_unlock(&channel->lock);
    TD_TRY(see_through(channel, given->job,
                       given->call(given->input, channel->communicator, channel->cuda_stream)));
    TD_CUDA_TRY(error, cudaEventRecord, channel->ended, channel->cuda_stream);
    TD_CUDA_TRY(error, cudaLaunchHostFunc, channel->cuda_stream, note_passing, channel);
    return TD_OK;
}

/* These two have the lock, and let it go meanwhile. */
static void carry_out(td_channel *channel) {
    order *given = channel->order;
    channel->order = NULL;
    if (channel->failure == TD_OK) {
        pthread_mutex_unlock(&channel->lock);
        td_status status = given->task(channel, given);
        pthread_mutex_lock(&channel->lock);
        if ((channel->failure = status) != TD_OK)
            channel->cause = given->job->error;
    }
    if ((given->status = channel->failure) != TD_OK)
        given->job->error = channel->cause;
    td_job_signal(given->job, &given->is_done);
}

static void watch(td_channel *channel) {
    struct timespec time = time_of(td_now() + WATCH_NS);
    if (pthread_cond_clockwait(&channel->bell, &channel->lock, CLOCK_MONOTONIC, &time) == 0)
        return;
    if (channel->passed > channel->settled)
        channel->deadline = td_now() + channel->timeout_ns;
    settle(channel, channel->passed);
    bool is_busy = false;
    if (channel->settled < channel->launched)
        channel->failure = inspect(channel, channel->waiting, &is_busy, &channel->cause);
}

/* A failure is on record before the abort, which is what lets a waiting job go on. */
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
        } else if (channel->order) {
            carry_out(channel);
        } else if (channel->settled < channel->launched) {
            watch(channel);
        } else {
            pthread_cond_wait(&channel->bell, &channel->lock);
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

static td_status give(td_channel *channel, order *given) {
    pthread_mutex_lock(&channel->lock);
    channel->order = given;
    pthread_cond_signal(&channel->bell);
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
    pthread_cond_init(&made->bell, NULL);
    if (pthread_create(&made->thread, NULL, serve, made) != 0) {
        free(made);
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "cannot start a thread");
    }
    pthread_setname_np(made->thread, "tensord-nccl");
    channels[device] = made;
    return TD_OK;
}

static td_status claim_locked(int device, td_error *error) {
    if (!channels[device])
        TD_TRY(create(device, error));
    struct timespec end = time_of(td_now() + CLAIM_PATIENCE_NS);
    while (channels[device]->is_claimed)
        if (pthread_cond_clockwait(&channel_closed, &channels_lock, CLOCK_MONOTONIC, &end) != 0)
            return TD_FAIL(error, TD_FAILED_PRECONDITION,
                           "another session on cuda:%d is in a group, and a GPU can be in only one",
                           device);
    channels[device]->is_claimed = true;
    return TD_OK;
}

static td_status claim(void *context) {
    td_job *job = context;
    pthread_mutex_lock(&channels_lock);
    td_status status = claim_locked(job->stream->device, &job->error);
    pthread_mutex_unlock(&channels_lock);
    return status;
}

td_status td_channel_open(td_job *job, const char *host, td_channel **channel) {
    TD_TRY(td_job_block(job, claim, job));
    td_channel *claimed = channels[job->stream->device];
    td_status status = give(claimed, &(order){prepare, job, .input = host});
    if (status == TD_OK)
        *channel = claimed;
    else
        td_channel_close(claimed);
    return status;
}

td_status td_channel_invite(td_job *job, td_channel *channel, ncclUniqueId *id) {
    return give(channel, &(order){invite, job, .output = id});
}

td_status td_channel_connect(td_job *job, td_channel *channel, const ncclUniqueId *id) {
    return give(channel, &(order){connect_members, job, .input = id});
}

td_status td_channel_launch(td_job *job, td_channel *channel, td_parcel *parcel, td_nccl_call *call,
                            const void *context) {
    const td_cuda_stream *stream = td_cuda_stream_of(job);
    TD_TRY(td_cuda_enter(job));
    TD_CUDA_TRY(&job->error, cudaEventRecord, stream->mark, stream->work);
    TD_CUDA_TRY(&job->error, cudaStreamWaitEvent, channel->cuda_stream, stream->mark,
                cudaEventWaitDefault);
    return give(channel, &(order){launch, job, call, context, parcel});
}

td_status td_channel_wait(td_job *job, td_channel *channel) {
    TD_TRY(td_cuda_enter(job));
    pthread_mutex_lock(&channel->lock);
    channel->waiting = job;
    pthread_mutex_unlock(&channel->lock);
    td_status status = td_cuda_await_event(job, channel->ended);
    pthread_mutex_lock(&channel->lock);
    channel->waiting = NULL;
    if (status == TD_OK && (status = channel->failure) != TD_OK)
        job->error = channel->cause;
    if (status == TD_OK)
        settle(channel, channel->launched);
    pthread_mutex_unlock(&channel->lock);
    return outcome(job, status);
}

void td_channel_discard(td_channel *channel, td_parcel *parcel) {
    pthread_mutex_lock(&channel->lock);
    parcel->next = channel->discarded;
    channel->discarded = parcel;
    settle(channel, 0);
    pthread_mutex_unlock(&channel->lock);
}

/* The next group's orders wait behind the closing. */
void td_channel_close(td_channel *channel) {
    pthread_mutex_lock(&channel->lock);
    channel->is_closing = true;
    pthread_cond_signal(&channel->bell);
    pthread_mutex_unlock(&channel->lock);
    pthread_mutex_lock(&channels_lock);
    channel->is_claimed = false;
    pthread_cond_broadcast(&channel_closed);
    pthread_mutex_unlock(&channels_lock);
}

void td_channels_stop(void) {
    for (int device = 0; device < TD_MOST_DEVICES; device++) {
        td_channel *channel = channels[device];
        if (!channel)
            continue;
        pthread_mutex_lock(&channel->lock);
        channel->is_stopping = true;
        pthread_cond_signal(&channel->bell);
        pthread_mutex_unlock(&channel->lock);
        pthread_join(channel->thread, NULL);
    }
}
