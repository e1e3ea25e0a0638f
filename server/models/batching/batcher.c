/* The run that opens a batch leads it: it waits for others, computes the whole, and pays for that.
 * Each member then copies its own rows out. A batch holds references of its own to all that it
 * needs, so a member that is cancelled simply leaves.
 *
 * A proof shows that a run of N rows gives each what it gives alone. A member needs one for its own
 * number of rows, and the batch for its total; together they show that the member's answer is the
 * same either way. A run asks for its proof before it joins, so one that has none does not wait. */
#include "server/models/batching/batcher.h"

#include "compute/core/device.h"
#include "compute/exec/eager.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>
#include <time.h>

#define MOST_PORTS 256
#define DEFAULT_DELAY_MS 2
#define STOP_CHECK_NS 20000000 /* how often a waiting leader looks whether it was stopped */
#define NS_PER_SECOND 1000000000

typedef struct batch {
    td_batcher *batcher;
    td_arena arena; /* which it lies in */
    struct batch *next_open;
    enum { OPEN, CLOSED, COMPUTED, FAILED } state;
    size_t references, count;
    int64_t rows;
    uint64_t device;     /* the td_stream_key of every member */
    td_job **jobs;       /* by member; NULL for one that has left */
    td_tensor **feeds;   /* by input, and then by member */
    td_tensor **results; /* by output; NULL for one that nobody wants */
    bool *wanted;
} batch;

struct td_batcher {
    td_batch_counts *counts;
    td_model *model;
    const td_graph_desc *desc;
    td_batching settings;
    td_batch_proofs *proofs;
    pthread_mutex_t lock; /* guards `open`, and each batch but for its tensors once it is closed */
    pthread_cond_t closed;
    batch *open;
};

/* One run's place in a batch. */
typedef struct {
    td_job *job;
    td_run *run;
    td_tensor *feeds[MOST_PORTS]; /* by input */
    size_t outputs[MOST_PORTS];   /* by fetch */
    int64_t rows, first_row;
    batch *batch;
    size_t index;
} member;

td_status td_read_batching(const td_object *object, td_batching *batching, td_error *error) {
    static const td_field fields[] = {
        {"size", TD_FIELD_INTEGER, .required = true}, {"delay_ms", TD_FIELD_NUMBER}, {0}};
    *batching = (td_batching){0};
    if (!object)
        return TD_OK;
    TD_TRY(td_object_check_fields(object, fields, "batch", error));
    batching->size = td_get_integer(object, "size", 0);
    batching->delay_ms = td_get_number(object, "delay_ms", DEFAULT_DELAY_MS);
    if (batching->size < 1 || batching->size > TD_MAX_BATCH_SIZE)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "a batch's size is from 1 to %d, not %" PRId64,
                       TD_MAX_BATCH_SIZE, batching->size);
    if (!(batching->delay_ms >= 0 && batching->delay_ms <= TD_MAX_BATCH_DELAY_MS))
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "a batch's delay_ms is from 0 to %d, not %g",
                       TD_MAX_BATCH_DELAY_MS, batching->delay_ms);
    return TD_OK;
}

void td_write_batching(td_writer *writer, td_batching batching) {
    td_nest map = td_write_map(writer);
    td_write_integer(td_key(writer, "size"), batching.size);
    td_write_real(td_key(writer, "delay_ms"), batching.delay_ms);
    td_write_end(writer, map);
}

static td_status check_ports(const td_port *ports, size_t count, const char *side,
                             td_error *error) {
    if (count == 0 || count > MOST_PORTS)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "batching takes from 1 to %d %ss, not %zu",
                       MOST_PORTS, side, count);
    for (const td_port *port = ports; port < ports + count; port++) {
        bool is_fixed =
            port->has_shape && (port->shape.rank == 0 || port->shape.sizes[0] != TD_FREE_SIZE);
        if (is_fixed || port->is_array || port->lod_level > 0)
            return TD_FAIL(error, TD_INVALID_ARGUMENT,
                           "batching needs dense tensors with a free first size, which the %s "
                           "\"%.200s\" is not",
                           side, port->name);
    }
    return TD_OK;
}

td_status td_batcher_create(td_job *job, td_batch_counts *counts, td_model *model,
                            td_batching settings, td_batcher **batcher) {
    const td_graph_desc *desc = td_model_graph(model)->desc;
    TD_TRY(check_ports(desc->inputs, desc->input_count, "input", &job->error));
    TD_TRY(check_ports(td_model_outputs(model), desc->output_count, "output", &job->error));
    if (desc->update_count > 0)
        return TD_FAIL(&job->error, TD_INVALID_ARGUMENT, "a graph with updates cannot be batched");
    td_batcher *made = td_alloc(job->account, sizeof *made, &job->error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    *made = (td_batcher){counts,
                         model,
                         desc,
                         settings,
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .closed = PTHREAD_COND_INITIALIZER};
    td_status status = td_batch_proofs_create(job, model, &made->proofs);
    if (status == TD_OK)
        *batcher = made;
    else
        td_free(made);
    return status;
}

void td_batcher_destroy(td_batcher *batcher) {
    if (batcher)
        td_batch_proofs_destroy(batcher->proofs);
    td_free(batcher);
}

td_batching td_batcher_settings(const td_batcher *batcher) {
    return batcher->settings;
}

td_batch_obstacle td_batcher_obstacle(const td_batcher *batcher) {
    return batcher ? td_batch_proofs_obstacle(batcher->proofs) : (td_batch_obstacle){""};
}

static size_t port_index(const td_port *ports, size_t count, const char *name) {
    size_t index = 0;
    while (index < count && strcmp(ports[index].name, name) != 0)
        index++;
    return index;
}

/* Whether the run feeds each input inline, with one number of rows, fetches only outputs, and
 * has rows that are independent. */
static bool can_join(const td_batcher *batcher, member *me) {
    const td_graph_desc *desc = batcher->desc;
    const td_run *run = me->run;
    if (run->feed_count != desc->input_count || run->fetch_count > MOST_PORTS || run->profile)
        return false;
    for (const td_feed *feed = run->feeds; feed < run->feeds + run->feed_count; feed++) {
        size_t input = port_index(desc->inputs, desc->input_count, feed->name);
        td_tensor *value = feed->value;
        if (input == desc->input_count || me->feeds[input] || !value || value->kind != TD_DENSE ||
            value->shape.rank == 0 || (feed > run->feeds && value->shape.sizes[0] != me->rows))
            return false;
        me->feeds[input] = value;
        me->rows = value->shape.sizes[0];
    }
    for (size_t i = 0; i < run->fetch_count; i++) {
        me->outputs[i] = port_index(desc->outputs, desc->output_count, run->fetches[i]);
        if (me->outputs[i] == desc->output_count)
            return false;
    }
    return me->rows > 0 && me->rows < batcher->settings.size &&
           td_batch_proofs_allow(me->job, batcher->proofs, me->feeds, TD_MAX(me->rows, 2));
}

static td_tensor **feeds_of(const batch *of, size_t input) {
    return of->feeds + (input * (size_t)of->batcher->settings.size);
}

static bool is_alike(const batch *open, const member *me) {
    for (size_t input = 0; input < open->batcher->desc->input_count; input++) {
        const td_tensor *theirs = feeds_of(open, input)[0], *mine = me->feeds[input];
        assert(theirs && mine);
        td_shape shape = theirs->shape;
        shape.sizes[0] = me->rows;
        if (theirs->dtype != mine->dtype || !td_shape_equal(&shape, &mine->shape))
            return false;
    }
    return open->device == td_stream_key(me->job->stream);
}

static void close_locked(batch *open) {
    if (open->state != OPEN)
        return;
    batch **link = &open->batcher->open;
    while (*link != open)
        link = &(*link)->next_open;
    *link = open->next_open;
    open->state = CLOSED;
    pthread_cond_broadcast(&open->batcher->closed);
}

static batch *open_locked(td_batcher *batcher, td_job *job) {
    size_t size = (size_t)batcher->settings.size, outputs = batcher->desc->output_count;
    td_arena arena = {.account = job->account};
    td_error *error = &job->error;
    batch *made = td_arena_alloc(&arena, 1, sizeof *made, error);
    if (!made || !(made->jobs = td_arena_alloc(&arena, size, sizeof(td_job *), error)) ||
        !(made->feeds = td_arena_alloc(&arena, size * batcher->desc->input_count,
                                       sizeof(td_tensor *), error)) ||
        !(made->results = td_arena_alloc(&arena, outputs, sizeof(td_tensor *), error)) ||
        !(made->wanted = td_arena_alloc(&arena, outputs, sizeof(bool), error))) {
        td_arena_clear(&arena);
        return NULL;
    }
    made->batcher = batcher;
    made->device = td_stream_key(job->stream);
    made->arena = arena;
    made->next_open = batcher->open;
    return batcher->open = made;
}

static void add_locked(batch *open, member *me) {
    me->index = open->count++;
    me->first_row = open->rows;
    open->references++;
    open->rows += me->rows;
    open->jobs[me->index] = me->job;
    for (size_t input = 0; input < open->batcher->desc->input_count; input++)
        feeds_of(open, input)[me->index] = td_tensor_retain(me->feeds[input]);
    for (size_t i = 0; i < me->run->fetch_count; i++)
        open->wanted[me->outputs[i]] = true;
    if (open->rows == open->batcher->settings.size)
        close_locked(open);
}

static td_status join(td_batcher *batcher, member *me) {
    pthread_mutex_lock(&batcher->lock);
    batch *open = batcher->open;
    while (open && !is_alike(open, me))
        open = open->next_open;
    if (open && open->rows + me->rows > batcher->settings.size) {
        close_locked(open);
        open = NULL;
    }
    me->batch = open ? open : open_locked(batcher, me->job);
    if (me->batch)
        add_locked(me->batch, me);
    pthread_mutex_unlock(&batcher->lock);
    return me->batch ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

static void leave(member *me) {
    batch *of = me->batch;
    const td_graph_desc *desc = of->batcher->desc;
    pthread_mutex_lock(&of->batcher->lock);
    of->jobs[me->index] = NULL;
    bool is_last = --of->references == 0;
    pthread_mutex_unlock(&of->batcher->lock);
    if (!is_last)
        return;
    for (size_t input = 0; input < desc->input_count; input++)
        td_tensors_release(feeds_of(of, input), of->count);
    td_tensors_release(of->results, desc->output_count);
    td_arena_clear(&of->arena);
}

/* Leading. */

static td_status wait_for_members(void *context) {
    member *leader = context;
    td_batcher *batcher = leader->batch->batcher;
    uint64_t now = td_now(), end = now + (uint64_t)(batcher->settings.delay_ms * 1e6);
    pthread_mutex_lock(&batcher->lock);
    for (; leader->batch->state == OPEN && now < end && leader->job->stop == TD_OK;
         now = td_now()) {
        uint64_t until = TD_MIN(end, now + STOP_CHECK_NS);
        struct timespec time = {(time_t)(until / NS_PER_SECOND), (long)(until % NS_PER_SECOND)};
        pthread_cond_clockwait(&batcher->closed, &batcher->lock, CLOCK_MONOTONIC, &time);
    }
    pthread_mutex_unlock(&batcher->lock);
    return TD_OK;
}

static bool has_row_for_each(const td_tensor *result, int64_t rows) {
    return result->kind == TD_DENSE && td_host_can_read(result) && result->shape.rank > 0 &&
           result->shape.sizes[0] == rows;
}

static td_status run_joined(member *leader, td_tensor *const *joined) {
    batch *of = leader->batch;
    const td_graph_desc *desc = of->batcher->desc;
    td_feed feeds[MOST_PORTS];
    const char *fetches[MOST_PORTS];
    td_tensor *results[MOST_PORTS];
    td_run run = {.feeds = feeds, .fetches = fetches, .results = results};
    run.random = leader->run->random;
    for (; run.feed_count < desc->input_count; run.feed_count++)
        feeds[run.feed_count] =
            (td_feed){desc->inputs[run.feed_count].name, joined[run.feed_count]};
    for (size_t output = 0; output < desc->output_count; output++)
        if (of->wanted[output])
            fetches[run.fetch_count++] = desc->outputs[output].name;
    TD_TRY(td_model_run(leader->job, of->batcher->model, &run));

    bool splits = true;
    for (size_t output = 0, next = 0; output < desc->output_count && splits; output++)
        if (of->wanted[output])
            splits =
                td_tensor_to_host(leader->job, results[next++], &of->results[output]) == TD_OK &&
                has_row_for_each(of->results[output], of->rows);
    td_tensors_release(results, run.fetch_count);
    return splits ? TD_OK : TD_FAILED_PRECONDITION;
}

static td_status compute(member *leader) {
    batch *of = leader->batch;
    size_t inputs = of->batcher->desc->input_count;
    td_tensor *joined[MOST_PORTS] = {0};
    td_status status = TD_OK;
    for (size_t input = 0; input < inputs && status == TD_OK; input++)
        status = td_op_run(leader->job, "Concat", TD_ATTRS(TD_INT("axis", 0)), feeds_of(of, input),
                           of->count, &joined[input]);
    if (status == TD_OK)
        status = run_joined(leader, joined);
    td_tensors_release(joined, inputs);
    return status;
}

/* Both return whether the batch has results. */
static bool lead(member *leader) {
    batch *of = leader->batch;
    td_batcher *batcher = of->batcher;
    td_status status = td_job_block(leader->job, wait_for_members, leader);
    pthread_mutex_lock(&batcher->lock);
    close_locked(of);
    pthread_mutex_unlock(&batcher->lock);

    bool is_computed =
        status == TD_OK && of->count > 1 &&
        td_batch_proofs_allow(leader->job, batcher->proofs, leader->feeds, of->rows) &&
        compute(leader) == TD_OK;
    batcher->counts->batches += is_computed;
    batcher->counts->runs += is_computed ? of->count : 0;
    pthread_mutex_lock(&batcher->lock);
    of->state = is_computed ? COMPUTED : FAILED;
    for (size_t i = 1; i < of->count; i++)
        if (of->jobs[i])
            td_job_wake(of->jobs[i]);
    pthread_mutex_unlock(&batcher->lock);
    return is_computed;
}

static bool follow(member *me) {
    td_batcher *batcher = me->batch->batcher;
    while (td_job_poll(me->job) == TD_OK) {
        pthread_mutex_lock(&batcher->lock);
        int state = me->batch->state;
        pthread_mutex_unlock(&batcher->lock);
        if (state == COMPUTED || state == FAILED)
            return state == COMPUTED;
        td_job_park(me->job);
    }
    return false;
}

static td_status take_rows(member *me) {
    td_run *run = me->run;
    td_status status = TD_OK;
    memset((void *)run->results, 0, run->fetch_count * sizeof(td_tensor *));
    for (size_t i = 0; i < run->fetch_count && status == TD_OK; i++) {
        const td_tensor *whole = me->batch->results[me->outputs[i]];
        size_t offset = td_tensor_bytes(whole) / (size_t)me->batch->rows * (size_t)me->first_row;
        td_shape shape = whole->shape;
        shape.sizes[0] = me->rows;
        status = td_tensor_from_data(me->job, whole->dtype, &shape, (char *)whole->data + offset,
                                     &run->results[i]);
    }
    if (run->gate)
        status = run->gate(me->job, run, status);
    if (status != TD_OK)
        td_tensors_release(run->results, run->fetch_count);
    return status;
}

td_status td_batcher_run(td_job *job, td_batcher *batcher, td_run *run) {
    member me = {job, run};
    if (can_join(batcher, &me) && join(batcher, &me) == TD_OK) {
        bool has_results = me.index == 0 ? lead(&me) : follow(&me);
        td_status status = has_results ? take_rows(&me) : td_job_poll(job);
        leave(&me);
        if (has_results || status != TD_OK)
            return status;
    }
    return td_model_run(job, batcher->model, run);
}
