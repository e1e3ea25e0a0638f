/* Requests in flight on one connection, and the matching of replies to them.
 *
 * The client has no thread of its own: all reading happens inside a send or a receive. A request
 * that has been sent waits on the `awaited` list. When the scanner completes a reply, the request
 * with its id moves to `answered`, where it stays until tensord_receive asks for it.
 *
 * A send that would block reads replies meanwhile. Otherwise a server that has stopped reading
 * until its replies are taken, and a client that is still writing, would wait for each other.
 *
 * A failure of the connection is final. Replies that came before it can still be received, and
 * every other call reports that same failure. */
#include "client/c/codec.h"
#include "client/c/stream.h"
#include "protocol/msgpack/scanner.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

enum { REQUEST, RESPONSE, NOTIFICATION };
enum { BUFFER_BYTES = 64 << 10 };

typedef struct {
    tensord_value result; /* first, since the caller frees the reply through it */
    td_message message;
} reply;

typedef struct request {
    uint32_t id;
    reply *answer;
    bool ignored; /* nobody will receive it */
    TAILQ_ENTRY(request) link;
} request;

TAILQ_HEAD(requests, request);

struct tensord_client {
    td_stream stream;
    int timeout_ms;
    uint32_t last_id;
    struct requests awaited, answered; /* oldest first, which is where most lookups end */
    td_error error;

    td_status failure; /* of the connection: it is final */
    td_error failure_cause;

    td_scanner scanner;
    reply *incoming; /* what the scanner is filling, or NULL between messages */
    char buffer[BUFFER_BYTES];
};

static request *find_request(const struct requests *list, int64_t id) {
    request *each;
    TAILQ_FOREACH (each, list, link) {
        if (each->id == id)
            break;
    }
    return each;
}

static void free_reply(reply *finished) {
    if (finished)
        td_message_clear(&finished->message);
    free(finished);
}

static void free_request(request *finished) {
    free_reply(finished->answer);
    free(finished);
}

static void free_requests(struct requests *list) {
    for (request *each = TAILQ_FIRST(list), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        free_request(each);
    }
}

/* Reads "code: message". */
static td_status parse_error(const td_object *text, td_error *error) {
    const char *colon = td_object_has_bytes(text) ? strstr(text->bytes, ": ") : NULL;
    if (!colon)
        return TD_FAIL(error, TD_INTERNAL, "the server sent an error without a code");
    td_status status = td_status_from_name(text->bytes, (size_t)(colon - text->bytes));
    return TD_FAIL(error, status == TD_OK ? TD_INTERNAL : status, "%s", colon + 2);
}

static bool is_message(const td_object *root, int kind, size_t count) {
    return root->type == TD_OBJECT_LIST && root->count == count &&
           root->items[0].type == TD_OBJECT_INTEGER && root->items[0].integer == kind;
}

/* Hands the message that has just arrived to its request. */
static td_status deliver(tensord_client *client, td_error *error) {
    const td_object *root = &client->incoming->message.root;
    TD_TRY(client->incoming->message.status);
    /* This client sends no notifications, so an error is the server's reason for hanging up. */
    if (is_message(root, NOTIFICATION, 3) && root->items[2].type == TD_OBJECT_LIST &&
        root->items[2].count == 1)
        return parse_error(&root->items[2].items[0], error);
    request *pending = is_message(root, RESPONSE, 4) && root->items[1].type == TD_OBJECT_INTEGER
                           ? find_request(&client->awaited, root->items[1].integer)
                           : NULL;
    if (!pending)
        return TD_FAIL(error, TD_INTERNAL, "the server sent what answers no request");

    TAILQ_REMOVE(&client->awaited, pending, link);
    pending->answer = client->incoming;
    client->incoming = NULL;
    if (pending->ignored)
        free_request(pending);
    else
        TAILQ_INSERT_TAIL(&client->answered, pending, link);
    return TD_OK;
}

static td_status scan(tensord_client *client, const char *bytes, size_t size, td_error *error) {
    for (size_t at = 0, used; at < size; at += used) {
        if (!client->incoming) {
            client->incoming = calloc(1, sizeof *client->incoming);
            if (!client->incoming)
                return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "out of memory");
            td_scanner_start(&client->scanner, &client->incoming->message, TD_WIDEST_LIMITS);
        }
        TD_TRY(td_scanner_feed(&client->scanner, bytes + at, size - at, &used, error));
        if (client->scanner.done)
            TD_TRY(deliver(client, error));
    }
    return TD_OK;
}

/* Takes in what has arrived, if anything. Large tensors go straight to where they will stay. */
static td_status read_some(tensord_client *client, size_t *size, td_error *error) {
    void *place = NULL;
    size_t room = client->incoming ? td_scanner_read_buffer(&client->scanner, &place) : 0;
    if (room < sizeof client->buffer) {
        place = client->buffer;
        room = sizeof client->buffer;
    }
    TD_TRY(td_stream_read(&client->stream, place, room, size, error));
    return scan(client, place, *size, error);
}

static td_status wait_and_read(tensord_client *client, short events, td_error *error) {
    size_t size;
    TD_TRY(td_stream_wait(&client->stream, events, client->timeout_ms, error));
    return read_some(client, &size, error);
}

/* Reads the replies that have already come, and the server's reason for closing if it gave one. */
static td_status drain_after_failed_write(tensord_client *client, td_error *error) {
    for (size_t size = 1; size > 0;)
        TD_TRY(read_some(client, &size, error));
    return TD_UNAVAILABLE;
}

static td_status write_all(tensord_client *client, struct iovec *pieces, size_t count,
                           td_error *error) {
    size_t written = 0;
    for (;;) {
        /* Drop what the last write took. */
        for (; count > 0 && written >= pieces->iov_len; pieces++, count--)
            written -= pieces->iov_len;
        if (count == 0)
            return TD_OK;
        *pieces = (struct iovec){(char *)pieces->iov_base + written, pieces->iov_len - written};
        if (td_stream_write(&client->stream, pieces, count, &written, error) != TD_OK)
            return drain_after_failed_write(client, error);
        if (written == 0)
            TD_TRY(wait_and_read(client, POLLIN | POLLOUT, error));
    }
}

/* Records the outcome of using the connection, and reports its failure, old or new. */
static td_status note_failure(tensord_client *client, td_status status) {
    if (status != TD_OK) {
        client->failure = status;
        client->error = client->failure_cause;
        td_stream_close(&client->stream);
    }
    return status;
}

static td_status encode_request(td_writer *writer, uint32_t id, const char *method,
                                const tensord_value *arguments) {
    if (arguments->type != TENSORD_TYPE_MAP && arguments->type != TENSORD_TYPE_NIL)
        return TD_FAIL(writer->error, TD_INVALID_TYPE, "the arguments must be a map, or nil");
    td_nest message = td_write_list(writer);
    td_write_integer(writer, REQUEST);
    td_write_integer(writer, id);
    td_write_string(writer, method);
    td_nest parameters = td_write_list(writer);
    if (arguments->type == TENSORD_TYPE_MAP)
        TD_TRY(td_write_value(writer, arguments));
    td_write_end(writer, parameters);
    td_write_end(writer, message);
    return writer->status;
}

static td_status send_request(tensord_client *client, td_arena *arena, const char *method,
                              const tensord_value *arguments, uint32_t *id) {
    TD_TRY(note_failure(client, client->failure));
    td_writer writer = {.arena = arena, .error = &client->error};
    client->last_id++;
    TD_TRY(encode_request(&writer, client->last_id, method, arguments));
    size_t count = td_writer_piece_count(&writer);
    struct iovec *pieces = td_arena_alloc(arena, count, sizeof *pieces, &client->error);
    request *pending = pieces ? malloc(sizeof *pending) : NULL;
    if (!pending)
        return TD_FAIL(&client->error, TD_RESOURCE_EXHAUSTED, "out of memory");
    for (size_t i = 0; i < count; i++)
        pieces[i] = td_writer_piece(&writer, i);

    *pending = (request){.id = client->last_id, .ignored = !id};
    TAILQ_INSERT_TAIL(&client->awaited, pending, link);
    if (id)
        *id = pending->id;
    return note_failure(client, write_all(client, pieces, count, &client->failure_cause));
}

tensord_status tensord_send(tensord_client *client, const char *method, tensord_value arguments,
                            uint32_t *id) {
    td_arena arena = {0};
    td_status status = send_request(client, &arena, method, &arguments, id);
    td_arena_clear(&arena);
    return (tensord_status)status;
}

static td_status await_reply(tensord_client *client, uint32_t id, reply **answer) {
    request *pending = find_request(&client->answered, id) ?: find_request(&client->awaited, id);
    if (!pending || pending->ignored)
        return TD_FAIL(&client->error, TD_NOT_FOUND, "request %u is not in flight", id);
    td_status status = client->failure;
    while (!pending->answer && status == TD_OK)
        status = wait_and_read(client, POLLIN, &client->failure_cause);
    note_failure(client, status);
    if (!pending->answer)
        return status;
    TAILQ_REMOVE(&client->answered, pending, link);
    *answer = pending->answer;
    free(pending);
    return TD_OK;
}

static td_status read_result(reply *answer, td_error *error) {
    const td_object *items = answer->message.root.items;
    if (items[2].type != TD_OBJECT_NIL)
        return parse_error(&items[2], error);
    td_status status = td_read_value(&items[3], &answer->message.arena, &answer->result, error);
    if (status == TD_OK || status == TD_RESOURCE_EXHAUSTED)
        return status;
    td_error_prepend(error, "the server broke the protocol: ");
    return TD_INTERNAL;
}

tensord_status tensord_receive(tensord_client *client, uint32_t id, tensord_value **result) {
    reply *answer = NULL;
    td_status status = await_reply(client, id, &answer);
    if (status == TD_OK)
        status = read_result(answer, &client->error);
    if (result)
        *result = status == TD_OK ? &answer->result : NULL;
    if (!result || status != TD_OK)
        free_reply(answer);
    return (tensord_status)status;
}

tensord_status tensord_call(tensord_client *client, const char *method, tensord_value arguments,
                            tensord_value **result) {
    uint32_t id = 0;
    if (result)
        *result = NULL;
    tensord_status status = tensord_send(client, method, arguments, &id);
    return status == TENSORD_OK ? tensord_receive(client, id, result) : status;
}

tensord_status tensord_cancel(tensord_client *client, uint32_t id) {
    return tensord_send(client, "request.cancel", TENSORD_MAP({"id", tensord_integer(id)}), NULL);
}

void tensord_free(tensord_value *result) {
    if (!result)
        return;
    /* Trimming before the free keeps this result's pages for the next one. Later trims return them
     * to the system if they go unused. */
    td_memory_trim();
    free_reply((reply *)result);
}

tensord_status tensord_connect(const tensord_options *options, tensord_client **connected) {
    static const tensord_options defaults;
    options = options ?: &defaults;
    tensord_client *client = calloc(1, sizeof *client);
    *connected = client;
    if (!client)
        return TENSORD_RESOURCE_EXHAUSTED;
    client->timeout_ms = options->timeout_ms;
    TAILQ_INIT(&client->awaited);
    TAILQ_INIT(&client->answered);

    td_status status = td_stream_open(&client->stream, options, &client->failure_cause);
    if (status != TD_OK || !options->token)
        return (tensord_status)note_failure(client, status);
    return tensord_call(client, "server.hello",
                        TENSORD_MAP({"token", tensord_string(options->token)}), NULL);
}

const char *tensord_message(const tensord_client *client) {
    return client ? client->error.message : "out of memory";
}

void tensord_close(tensord_client *client) {
    if (!client)
        return;
    td_stream_close(&client->stream);
    free_requests(&client->awaited);
    free_requests(&client->answered);
    free_reply(client->incoming);
    free(client);
    /* The first trim only marks recently freed pages, and the second returns them. */
    if (td_memory_trim())
        td_memory_trim();
}
