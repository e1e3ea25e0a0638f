/* graph.run. */
#include "compute/autograd/graph_hook.h"
#include "compute/collective/group.h"
#include "compute/core/random_key.h"
#include "compute/train/optimizer_state.h"
#include "compute/train/trainer.h"
#include "server/methods/support/profile.h"
#include "server/methods/support/replica_run.h"
#include "server/methods/support/session_models.h"
#include "server/methods/support/stores.h"
#include "server/models/catalog/catalog.h"
#include "server/rpc/method.h"
#include "server/rpc/queue.h"

#include <inttypes.h>

/* The most feeds, and the longest name, that the loop thread looks through. */
#define MOST_OVERLAPPING_FEEDS 1024
#define LONGEST_PUBLISHED_NAME 256

#define MOST_IN_BATCHES 256 /* of one session's runs at once */

typedef struct {
    td_request *request;
    td_named_model *named;
    td_run run;
    const char **fetches;
    td_store *stores; /* by fetch */
    enum { INFERS, STEPS, EVALUATES } task;
    td_record *record;
    bool is_joint; /* with the rest of the session's group */
} graph_call;

static td_status read_task(graph_call *call) {
    const td_object *arguments = call->request->arguments, *mode = td_object_get(arguments, "mode");
    td_error *error = call->request->error;
    if (!call->named->trainer)
        return mode || td_object_get(arguments, "lr") || td_object_get(arguments, "place")
                   ? TD_FAIL(error, TD_INVALID_ARGUMENT,
                             "only a trainer takes lr and mode, or a place")
                   : TD_OK;
    call->task = td_object_is(mode, "eval") ? EVALUATES : STEPS;
    if (mode && call->task == STEPS && !td_object_is(mode, "train"))
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "mode is train or eval, not \"%.200s\"",
                       mode->bytes);
    if (td_get_boolean(arguments, "grad", false))
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "a trainer's run cannot be recorded");
    return TD_OK;
}

static const td_port *default_fetches(const graph_call *call, size_t *count) {
    if (call->task == EVALUATES)
        return td_trainer_outputs(call->named->trainer, count);
    const td_graph_desc *desc = td_model_graph(call->named->model)->desc;
    *count = desc->output_count;
    return call->task == STEPS ? td_trainer_loss(call->named->trainer) : desc->outputs;
}

static td_status read_feed(td_request *request, const td_object *value, td_feed *feed) {
    if (td_object_has_bytes(value)) {
        TD_TRY(td_object_check(value, TD_FIELD_STRING, "a variable's name", request->error));
        return td_request_variable(request, value->bytes, &feed->variable);
    }
    TD_TRY(td_request_tensor(request, value, &feed->value));
    return td_request_hold_tensor(request, feed->value);
}

static td_status read_feeds(graph_call *call) {
    td_request *request = call->request;
    const td_object *map = td_object_get(request->arguments, "feeds");
    td_feed *feeds =
        td_arena_alloc(request->arena, td_object_count(map), sizeof *feeds, request->error);
    if (!(call->run.feeds = feeds))
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < td_object_count(map); i++) {
        if (td_object_value(map, i)->type == TD_OBJECT_NIL)
            continue;
        td_feed *feed = &feeds[call->run.feed_count++];
        feed->name = td_object_key(map, i)->bytes;
        td_status status = read_feed(request, td_object_value(map, i), feed);
        if (status != TD_OK) {
            td_error_prepend(request->error, "feed \"%.200s\": ", feed->name);
            return status;
        }
    }
    return TD_OK;
}

/* `seen` leads from a name to its store, so that each value is fetched once. */
static td_status add_fetch(graph_call *call, td_map *seen, const char *name, const char *variable) {
    td_store *store = td_map_get(seen, name);
    if (!store) {
        store = &call->stores[call->run.fetch_count];
        call->fetches[call->run.fetch_count++] = name;
        TD_TRY(td_map_put(seen, name, store, call->request->error));
    }
    store->name = variable;
    return TD_OK;
}

static td_status list_fetches(graph_call *call, td_map *seen) {
    td_request *request = call->request;
    const td_object *named = td_object_get(request->arguments, "fetch");
    const td_object *stored = td_object_get(request->arguments, "store");
    size_t output_count = 0;
    const td_port *outputs = default_fetches(call, &output_count);
    size_t wanted = named ? named->count : output_count;
    size_t room = wanted + td_object_count(stored) + 1;
    td_arena *arena = request->arena;
    if (!(call->fetches = td_arena_alloc(arena, room, sizeof(char *), request->error)) ||
        !(call->stores = td_arena_alloc(arena, room, sizeof(td_store), request->error)) ||
        !(call->run.results = td_arena_alloc(arena, room, sizeof(td_tensor *), request->error)))
        return TD_RESOURCE_EXHAUSTED;
    call->run.fetches = call->fetches;
    for (size_t i = 0; i < wanted; i++)
        TD_TRY(add_fetch(call, seen, named ? named->items[i].bytes : outputs[i].name, NULL));
    for (size_t i = 0; i < td_object_count(stored); i++) {
        const td_object *variable = td_object_value(stored, i);
        if (variable->type == TD_OBJECT_NIL)
            continue;
        TD_TRY(td_object_check(variable, TD_FIELD_STRING, "a value of store", request->error));
        TD_TRY(add_fetch(call, seen, td_object_key(stored, i)->bytes, variable->bytes));
    }
    if (call->task == STEPS)
        call->fetches[call->run.fetch_count++] = TD_NEXT_STEP;
    return TD_OK;
}

static td_status read_fetches(graph_call *call) {
    td_map seen = {.account = call->request->job.account};
    td_status status = list_fetches(call, &seen);
    td_map_clear(&seen);
    return status;
}

static td_status reply_outputs(const td_run *run) {
    graph_call *call = run->context;
    td_writer *reply = &call->request->reply;
    size_t count = run->fetch_count - (call->task == STEPS);
    TD_TRY(td_stores_check(call->request, call->stores, run->results, count, call->record));
    td_nest map = td_write_map(td_key(reply, "outputs"));
    for (size_t i = 0; i < count; i++)
        if (!call->stores[i].name) {
            td_key(reply, call->fetches[i]);
            TD_TRY(td_reply_tensor(call->request, run->results[i]));
        }
    td_write_end(reply, map);
    if (call->task != INFERS)
        td_write_integer(td_key(reply, "step"), call->task == STEPS
                                                    ? td_tensor_int(run->results[count], 0)
                                                    : td_trainer_step(call->named->trainer));
    if (call->named->version > 0)
        td_write_integer(td_key(reply, "version"), call->named->version);
    return reply->status;
}

/* The reply is written, and a group has voted, before anything is committed. */
static td_status gate(td_job *job, td_run *run, td_status status) {
    const graph_call *call = run->context;
    if (status == TD_OK)
        status = reply_outputs(run);
    return call->is_joint ? td_group_vote(job, status) : status;
}

/* Leaves `*place` as it is if the request has none. */
static td_status read_place(td_request *request, td_tensor **place) {
    const td_object *list = td_object_get(request->arguments, "place");
    if (!list)
        return TD_OK;
    const int64_t *numbers = td_object_integers(list, request->arena, request->error);
    if (!numbers)
        return TD_RESOURCE_EXHAUSTED;
    if (list->count != TD_PLACE_SIZE || numbers[TD_PLACE_EPOCH] < 0 || numbers[TD_PLACE_ROW] < 0 ||
        numbers[TD_PLACE_ROW] >= numbers[TD_PLACE_ROW_COUNT])
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "place is [epoch, row, rows], counted from 0, with row below rows");
    TD_TRY(td_tensor_from_data(&request->job, TD_INT64, &TD_SHAPE(TD_PLACE_SIZE), numbers, place));
    return td_request_hold_tensor(request, *place);
}

/* The place moves only if the step commits. */
static td_status take_step(graph_call *call) {
    td_request *request = call->request;
    const td_object *rate = td_object_get(request->arguments, "lr");
    td_tensor *place = NULL;
    TD_TRY(read_place(request, &place));
    if (call->named->has_unchecked_state)
        TD_TRY(td_trainer_check_state(&request->job, call->named->trainer));
    call->named->has_unchecked_state = false;
    TD_TRY(td_trainer_run(&request->job, call->named->trainer, &call->run,
                          rate ? &(double){td_object_number(rate)} : NULL));
    if (place) {
        td_scope *variables = td_model_variables(call->named->model);
        td_variable_set(td_scope_find_local(variables, TD_PLACE_VARIABLE), place);
    }
    return TD_OK;
}

static td_status execute(graph_call *call) {
    td_job *job = &call->request->job;
    if (call->task == STEPS)
        return take_step(call);
    if (call->task == EVALUATES)
        return td_trainer_evaluate(job, call->named->trainer, &call->run);
    if (call->named->batcher && !call->run.profile)
        return td_batcher_run(job, call->named->batcher, &call->run);
    return td_model_run(job, call->named->model, &call->run);
}

/* Keeps the tape in step with what the run reads and writes. */
static td_status execute_tracked(graph_call *call) {
    td_job *job = &call->request->job;
    td_model *model = call->named->model;
    TD_TRY(td_run_refresh(job, model, &call->run));
    if (td_get_boolean(call->request->arguments, "grad", false))
        TD_TRY(td_record_run(job, model, &call->run, &call->record));
    td_journal journal = {job, {.account = job->account}, .final = true};
    td_status status = TD_OK;
    if (call->task != EVALUATES)
        status = td_run_note_updates(&journal, model, &call->run);
    if (status == TD_OK)
        status = execute(call);
    return td_journal_close(&journal, status, td_variable_written);
}

/* A session's own graph counts its runs, so that its nodes with a seed give the same stream
 * whatever else the session draws. A shared model goes by the session's count. */
static td_status take_random_state(graph_call *call) {
    td_request *request = call->request;
    TD_TRY(td_request_random(request, &call->run.random));
    if (!td_named_model_is_shared(call->named)) {
        int64_t *state = call->run.random->data;
        state[0] = (int64_t)td_mix((uint64_t)state[0], (uint64_t)state[1]);
        state[1] = call->named->draws++;
    }
    return td_request_hold_tensor(request, call->run.random);
}

static td_status run_model(graph_call *call) {
    td_request *request = call->request;
    td_run *run = &call->run;
    td_status task = read_task(call); /* A group must hear of its failure too. */
    TD_TRY(td_replica_run_begin(request, call->named, call->task == EVALUATES, &call->is_joint));
    TD_TRY(task);
    TD_TRY(read_feeds(call));
    if (call->is_joint)
        TD_TRY(td_replica_run_feed(request, call->named, run));
    TD_TRY(read_fetches(call));
    if (td_model_graph(call->named->model)->draws_random)
        TD_TRY(take_random_state(call));
    td_profile profile = {request->arena};
    if (td_get_boolean(request->arguments, "profile", false))
        run->profile = &profile;
    td_status status = td_stores_prepare(request, call->stores, run->fetch_count);
    if (status == TD_OK)
        status = execute_tracked(call);
    td_stores_finish(request, call->stores, run->results, run->fetch_count, call->record, status);
    if (status == TD_OK && run->profile)
        td_reply_profile(&request->reply, run->profile);
    td_record_release(call->record);
    td_tensors_release(run->results, run->fetch_count);
    return status;
}

static bool hides_published(const td_request *request, const td_named_model *named) {
    int64_t batch_size = 0;
    return named->hidden_version > 0 &&
           td_catalog_peek(request->session->tenant->catalog, named->name, &batch_size);
}

static td_status refuse_ambiguous(const td_named_model *named, td_error *error) {
    return TD_FAIL(
        error, TD_FAILED_PRECONDITION,
        "\"%s\" is a graph of this session, which has since published another under that "
        "name; run \"%s@%" PRId64 "\", or drop the session's graph",
        named->name, named->name, named->hidden_version);
}

static td_status graph_run(td_request *request) {
    graph_call call = {request, .run = {.gate = gate, .context = &call}};
    call.run.session = request->overlaps ? NULL : request->session->variables;
    TD_TRY(td_request_model(request, &call.named));
    if (hides_published(request, call.named))
        return refuse_ambiguous(call.named, request->error);
    td_status status = run_model(&call);
    if (call.is_joint && status == TD_DATA_LOSS)
        call.named->replica.is_equal = false; /* A GPU's commit can fail after the vote. */
    return call.is_joint ? td_group_vote(&request->job, status) : status;
}

static bool is_boolean(const td_object *object, bool value) {
    return object && object->type == TD_OBJECT_BOOLEAN && object->boolean == value;
}

static bool leaves_session_alone(const td_object *arguments) {
    const td_object *feeds = td_object_get(arguments, "feeds");
    if (feeds && (!td_object_is_map(feeds) || feeds->count > MOST_OVERLAPPING_FEEDS))
        return false;
    for (size_t i = 0; i < td_object_count(feeds); i++)
        if (td_object_value(feeds, i)->type != TD_OBJECT_MAP)
            return false;
    return td_object_count(td_object_get(arguments, "store")) == 0 &&
           !is_boolean(td_object_get(arguments, "grad"), true);
}

/* A session gets no more of the pool by overlapping than would keep the threads or two batches
 * busy, so that it cannot crowd out others. */
static size_t graph_run_overlap(td_request *request) {
    const td_object *name = td_object_get(request->arguments, "graph");
    td_session *session = request->queue->session;
    if (!is_boolean(td_object_get(request->arguments, "ordered"), false) || !name ||
        !td_object_has_bytes(name) || name->count > LONGEST_PUBLISHED_NAME ||
        !leaves_session_alone(request->arguments))
        return 0;
    pthread_mutex_lock(&session->graphs_lock);
    bool is_own = td_map_get(&session->graphs, name->bytes) != NULL;
    pthread_mutex_unlock(&session->graphs_lock);
    int64_t batch_size = 0;
    if (is_own || !td_catalog_peek(session->tenant->catalog, name->bytes, &batch_size))
        return 0;
    return TD_MAX(request->context->config->threads + 1,
                  TD_MIN(2 * (size_t)batch_size, MOST_IN_BATCHES));
}

static const td_method methods[] = {
    {"graph.run", graph_run, TD_ON_POOL,
     .arguments = {{"graph", TD_FIELD_STRING, .required = true},
                   {"feeds", TD_FIELD_MAP},
                   {"fetch", TD_FIELD_STRINGS},
                   {"store", TD_FIELD_MAP},
                   {"grad", TD_FIELD_BOOLEAN},
                   {"ordered", TD_FIELD_BOOLEAN},
                   {"profile", TD_FIELD_BOOLEAN},
                   {"per_replica", TD_FIELD_STRINGS},
                   {"lr", TD_FIELD_NUMBER},
                   {"place", TD_FIELD_INTEGERS},
                   {"mode", TD_FIELD_STRING}},
     .may_run_inline = true, .overlap = graph_run_overlap},
};
TD_REGISTER_METHODS(methods);
