#include "server/rpc/scheduler.h"

#include "server/host/log.h"
#include "server/net/connection.h"
#include "server/rpc/envelope.h"
#include "server/rpc/method.h"
#include "server/tenancy/statistics.h"

#include <assert.h>
#include <string.h>

/* The longest message that the loop thread works on itself. */
#define SMALL_MESSAGE ((size_t)8 << 10)

/* How long the loop thread runs jobs itself in one turn, and what it leaves to workers at once. */
#define LOOP_JOBS_NS 1500000
#define SLOW_JOB_NS 2500000
#define BRISK_MESSAGE ((size_t)1 << 20)
#define BRISK_OBJECTS_BYTES ((size_t)128 << 10)

#define NS_PER_MS 1000000

static void append(td_request_list *list, td_request *request) {
    request->next = NULL;
    *(list->last ? &list->last->next : &list->first) = request;
    list->last = request;
}

static void remove_from(td_request_list *list, td_request *request) {
    td_request **link = &list->first, *before = NULL;
    for (; *link != request; link = &before->next)
        before = *link;
    *link = request->next;
    if (list->last == request)
        list->last = before;
}

static td_waiting_line *line_of(td_request *request) {
    return request->overlaps ? &request->session->out_of_order : &request->session->in_order;
}

static void join_line(td_request *request) {
    td_waiting_line *line = line_of(request);
    request->stage = TD_AWAITS_SESSION;
    request->next_waiting = NULL;
    *(line->last ? &line->last->next_waiting : &line->first) = request;
    line->last = request;
}

static void leave_line(td_request *request) {
    td_waiting_line *line = line_of(request);
    td_request **link = &line->first, *before = NULL;
    for (; *link != request; link = &before->next_waiting)
        before = *link;
    *link = request->next_waiting;
    if (line->last == request)
        line->last = before;
}

/* Answering. */

TD_COLD static void log_failure(const td_request *request, const td_tenant *tenant) {
    bool is_our_fault = request->status == TD_INTERNAL || request->status == TD_DATA_LOSS;
    TD_LOG(is_our_fault ? TD_ERROR : TD_DEBUG, "request failed", "tenant",
           tenant ? tenant->name : "", "method", request->method ? request->method->name : "",
           "code", td_status_name(request->status), "error", request->error->message);
}

static void record(td_request *request) {
    td_tenant *tenant = request->connection->grant.tenant;
    if (tenant)
        td_statistics_record(tenant->statistics, request->method, request->status,
                             uv_hrtime() - request->arrival);
    if (request->status != TD_OK)
        log_failure(request, tenant);
}

static void answer(td_request *request) {
    td_connection *connection = request->connection;
    record(request);
    td_session_release(request->session);
    request->session = NULL;
    if (request->status == TD_OK) {
        td_connection_reply(connection, request);
        return;
    }
    td_connection_reply_error(connection, request->caller, request->status,
                              request->error->message);
    td_request_destroy(request);
}

static void note_for_chain(td_queue *queue, const td_request *request) {
    if (request->status != TD_OK && !(queue->chain_is_broken && request->is_chained))
        td_error_set(&queue->first_failure, "%s: %s", td_status_name(request->status),
                     request->error->message);
    queue->chain_is_broken = request->status != TD_OK;
}

static void finish(td_request *request) {
    td_queue *queue = &request->connection->queue;
    remove_from(request->overlaps ? &queue->overlapping : &queue->in_order, request);
    *(request->is_refusal ? &queue->refusals : &queue->length) -= 1;
    if (!request->overlaps)
        note_for_chain(queue, request);
    td_connection_stir(request->connection);
    answer(request);
}

/* Running. */

static void submit(td_request *request);

/* Lets the next in line have what the request had of its session. */
static void pass_turn_on(td_request *request) {
    td_session *session = request->session;
    td_request *next = line_of(request)->first;
    if (request->overlaps) {
        session->overlapping--;
        for (; next && session->overlapping < next->overlap_limit; next = line_of(request)->first) {
            leave_line(next);
            session->overlapping++;
            submit(next);
        }
    } else if (next) {
        leave_line(next);
        next->stage = TD_HAS_TURN;
        td_connection_stir(next->connection);
    } else {
        session->busy = false;
    }
}

static void complete(td_request *request) {
    if (request->session)
        pass_turn_on(request);
    finish(request);
}

static td_status work(td_job *job) {
    td_request *request = TD_OWNER(job, td_request, job);
    td_status status = td_request_invoke(request);
    td_message_free_blocks(&request->message); /* which is too slow for the loop thread */
    return status;
}

static void on_job_back(td_errand *errand) {
    td_request *request = TD_OWNER(errand, td_request, errand);
    td_server_note_work(request->connection->server);
    request->session->is_slow = uv_hrtime() - request->job_start > SLOW_JOB_NS;
    complete(request);
}

static void on_job_done(td_job *job, td_status status) {
    td_request *request = TD_OWNER(job, td_request, job);
    request->status = status;
    td_server_post(request->session->server, &request->errand, on_job_back);
}

static void submit(td_request *request) {
    request->stage = TD_RUNNING;
    request->on_loop = false;
    request->job_start = uv_hrtime();
    td_job_submit(&request->job, work, on_job_done);
}

static bool is_brisk(const td_request *request) {
    return request->method->is_brisk && !request->session->is_slow &&
           request->session->device == TD_NO_DEVICE &&
           (request->overlaps || !request->session->group) &&
           request->message.bytes <= BRISK_MESSAGE && request->arena->bytes <= BRISK_OBJECTS_BYTES;
}

/* Waking a worker, and then the loop, takes longer than many a small model does. */
static void begin_here_or_submit(td_request *request) {
    td_server *server = request->connection->server;
    uint64_t now = uv_hrtime();
    if (server->jobs_until == 0)
        server->jobs_until = now + LOOP_JOBS_NS;
    if (!is_brisk(request) || now >= server->jobs_until) {
        submit(request);
        return;
    }
    request->stage = TD_RUNNING;
    request->on_loop = false;
    request->job_start = now;
    if (td_job_begin_here(&request->job, work, on_job_done, server->jobs_until, &request->status))
        complete(request);
}

static td_status invoke_on_loop(td_request *request) {
    if (request->message.bytes > SMALL_MESSAGE)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT, "%s takes %zu bytes at most",
                       request->method->name, SMALL_MESSAGE);
    request->on_loop = true;
    return td_request_invoke(request);
}

/* Runs a request that has its session's turn. */
static void run_in_order(td_request *request) {
    assert(request->method); /* One without a method has failed before it gets a turn. */
    td_place_to_run where = request->method->where;
    if (request->status == TD_OK && where != TD_ON_LOOP)
        request->status = td_session_prepare(request->session, request->error);
    if (request->status != TD_OK) {
        complete(request);
        return;
    }
    if (where == TD_ON_LOOP ||
        (where == TD_LOOP_FIRST && request->message.bytes <= SMALL_MESSAGE)) {
        td_status status = invoke_on_loop(request);
        if (!request->deferred) {
            request->status = status;
            complete(request);
            return;
        }
    }
    begin_here_or_submit(request);
}

/* Stopping. */

TD_COLD static void stop(td_request *request, td_status reason) {
    if (request->stage == TD_RUNNING) {
        td_job_stop(&request->job, reason);
        return;
    }
    if (request->status != TD_OK)
        return;
    request->status = TD_FAIL(request->error, reason, "the request %s before it began",
                              reason == TD_CANCELLED ? "was cancelled" : "passed its deadline");
    td_message_free_blocks(&request->message);
    td_connection_stir(request->connection);
    if (request->stage == TD_AWAITS_SESSION) {
        leave_line(request);
        finish(request);
    }
}

typedef bool request_test(const td_request *request, int64_t operand);

static void stop_where(td_connection *connection, request_test *test, int64_t operand,
                       td_status reason) {
    td_request *lists[] = {connection->queue.in_order.first, connection->queue.overlapping.first};
    for (size_t i = 0; i < TD_COUNT_OF(lists); i++)
        for (td_request *request = lists[i], *next = NULL; request; request = next) {
            next = request->next;
            if (!test || test(request, operand))
                stop(request, reason);
        }
}

static bool has_id(const td_request *request, int64_t id) {
    return !request->caller.is_notification && request->caller.id == id;
}

static bool is_late(const td_request *request, int64_t now) {
    return request->deadline != 0 && request->deadline <= (uint64_t)now;
}

void td_queue_cancel(td_connection *connection, int64_t id) {
    stop_where(connection, has_id, id, TD_CANCELLED);
}

void td_queue_stop_all(td_connection *connection) {
    stop_where(connection, NULL, 0, TD_CANCELLED);
}

static void on_deadline(uv_timer_t *timer);

static void watch_deadline(td_request *request, uint64_t now) {
    td_queue *queue = &request->connection->queue;
    if (request->deadline <= now ||
        (queue->next_deadline && queue->next_deadline <= request->deadline))
        return;
    queue->next_deadline = request->deadline;
    uv_timer_start(&queue->timer, on_deadline, ((request->deadline - now) / NS_PER_MS) + 1, 0);
}

/* A request behind the first is answered no sooner for being late, so it needs no timer. */
static void on_deadline(uv_timer_t *timer) {
    td_connection *connection = timer->data;
    td_queue *queue = &connection->queue;
    uint64_t now = uv_hrtime();
    queue->next_deadline = 0;
    stop_where(connection, is_late, (int64_t)now, TD_DEADLINE_EXCEEDED);
    if (queue->in_order.first)
        watch_deadline(queue->in_order.first, now);
    for (td_request *request = queue->overlapping.first; request; request = request->next)
        watch_deadline(request, now);
}

/* Starting. */

static td_status check_permission(td_request *request) {
    if (!request->connection->grant.tenant && request->method->permission != TD_ANYONE)
        return TD_FAIL(request->error, TD_UNAUTHENTICATED,
                       "%s needs a token, which server.hello presents", request->method->name);
    return TD_OK;
}

static td_status check_start(td_request *request) {
    td_queue *queue = &request->connection->queue;
    TD_TRY(check_permission(request));
    if (request->is_chained && queue->chain_is_broken)
        return TD_FAIL(request->error, TD_FAILED_PRECONDITION, "an earlier request failed: %s",
                       queue->first_failure.message);
    uint64_t now = request->deadline ? uv_hrtime() : 0;
    if (is_late(request, (int64_t)now))
        stop(request, TD_DEADLINE_EXCEEDED);
    watch_deadline(request, now);
    return request->status;
}

static void start(td_request *request) {
    td_session *session = request->connection->session;
    if (request->status == TD_OK)
        request->status = check_start(request);
    if (request->status != TD_OK) {
        finish(request);
        return;
    }
    if (!session) {
        run_in_order(request);
        return;
    }
    td_request_bind(request, session);
    if (request->overlaps ? session->overlapping >= request->overlap_limit : session->busy) {
        join_line(request);
    } else if (request->overlaps) {
        session->overlapping++;
        submit(request);
    } else {
        session->busy = true;
        run_in_order(request);
    }
}

/* Answers one of the callers that a refusal stands for, other than the last. */
TD_COLD static void answer_refused(td_request *refusal) {
    record(refusal);
    td_connection_reply_error(refusal->connection, refusal->caller, refusal->status,
                              refusal->error->message);
    refusal->caller = refusal->refused[refusal->refused_answered++];
    refusal->connection->queue.refusals--;
}

void td_queue_advance(td_connection *connection) {
    for (td_request *first = NULL; (first = connection->queue.in_order.first);) {
        if (first->stage == TD_HAS_TURN)
            run_in_order(first);
        else if (first->stage != TD_QUEUED || td_connection_is_backed_up(connection))
            return;
        else if (first->refused_answered < first->refused_count)
            answer_refused(first);
        else
            start(first);
    }
}

/* Adding. */

static td_status check_room(td_request *request) {
    td_connection *connection = request->connection;
    size_t length = connection->queue.length, limit = connection->server->config->max_queue;
    if (length >= limit)
        return TD_FAIL(request->error, TD_RESOURCE_EXHAUSTED,
                       "the connection has reached --max-queue (%zu unanswered requests)", limit);
    if (length < TD_FREE_REQUESTS || td_block_account(request) == request->account)
        return TD_OK;
    /* Its account had no room for it when it began to arrive. */
    TD_TRY(td_recharge(request, request->account, request->error));
    return TD_FAIL(request->error, TD_RESOURCE_EXHAUSTED,
                   "--memory or --tenant-memory left no room to queue another request");
}

static td_status add_refused(td_request *refusal, td_caller caller, td_error *error) {
    size_t count = refusal->refused_count;
    if ((count & (count - 1)) == 0) {
        td_caller *grown =
            td_arena_alloc(refusal->arena, TD_MAX(1, 2 * count), sizeof *grown, error);
        if (!grown)
            return TD_RESOURCE_EXHAUSTED;
        if (count > 0)
            memcpy(grown, refusal->refused, count * sizeof *grown);
        refusal->refused = grown;
    }
    refusal->refused[refusal->refused_count++] = caller;
    return TD_OK;
}

/* A refusal too is answered in its turn. A run of them is kept as one request and a list of ids. */
TD_COLD static td_status refuse(td_request *request, td_error *error) {
    td_queue *queue = &request->connection->queue;
    td_request *last = queue->in_order.last;
    td_status status = TD_OK;
    if (queue->refusals == TD_MAX_REFUSALS) {
        status = TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "%s, and sent %zu more",
                         request->error->message, TD_MAX_REFUSALS);
    } else if (last && last->is_refusal) {
        status = add_refused(last, request->caller, error);
    } else {
        td_message_clear(&request->message);
        request->arena->account = request->connection->server->residency.newcomers;
        request->is_refusal = true;
        append(&queue->in_order, request);
        request = NULL;
    }
    queue->refusals += status == TD_OK;
    td_request_destroy(request);
    return status;
}

static void answer_at_once(td_request *request) {
    request->arena->account = NULL; /* Its needs are small, and a full session must be heard. */
    if (request->status == TD_OK)
        request->status = check_permission(request);
    if (request->status == TD_OK)
        request->status = invoke_on_loop(request);
    answer(request);
}

static size_t overlap_limit(td_request *request) {
    const td_session *session = request->connection->session;
    bool may = request->status == TD_OK && request->method && request->method->overlap &&
               !request->is_chained && session && !session->ended;
    return may ? request->method->overlap(request) : 0;
}

td_status td_queue_add(td_request *request, td_error *error) {
    td_connection *connection = request->connection;
    td_status status = td_envelope_open(request, error);
    if (status != TD_OK) {
        td_request_destroy(request);
        return status;
    }
    if (request->method && request->method->where == TD_AT_ONCE) {
        answer_at_once(request);
        return TD_OK;
    }
    if (connection->server->draining)
        request->status = TD_FAIL(request->error, TD_UNAVAILABLE, "the server is stopping");
    request->overlap_limit = overlap_limit(request);
    request->overlaps = request->overlap_limit > 0;

    if (check_room(request) != TD_OK) {
        request->status = TD_RESOURCE_EXHAUSTED;
        if (request->overlaps)
            answer(request);
        else
            TD_TRY(refuse(request, error));
    } else {
        connection->queue.length++;
        append(request->overlaps ? &connection->queue.overlapping : &connection->queue.in_order,
               request);
        if (request->overlaps)
            start(request);
    }
    td_queue_advance(connection);
    return TD_OK;
}
