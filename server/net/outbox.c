#include "server/net/outbox.h"

#define FIRST_SEGMENT_BYTES 768
#define SEGMENT_BYTES ((size_t)32 << 10)
#define LARGEST_COPIED_REPLY (SEGMENT_BYTES / 2)
#define PIECES_AT_ONCE 64
#define BYTES_AT_ONCE ((size_t)2 << 20)

/* Either copied bytes, which are one piece, or the pieces of a request's reply. */
typedef struct td_segment {
    STAILQ_ENTRY(td_segment) link;
    td_request *request;   /* or NULL */
    size_t piece, sent;    /* the first piece with something left, and how much of it has gone */
    size_t size, capacity; /* of `bytes` */
    char bytes[];
} td_segment;

static size_t piece_count(const td_segment *segment) {
    return segment->request ? td_writer_piece_count(&segment->request->reply) : 1;
}

static struct iovec piece_of(const td_segment *segment, size_t index) {
    if (segment->request)
        return td_writer_piece(&segment->request->reply, index);
    return (struct iovec){(char *)segment->bytes, segment->size};
}

void td_outbox_init(td_outbox *outbox) {
    *outbox = (td_outbox){0};
    STAILQ_INIT(&outbox->segments);
}

/* Every request is answered, even a full session's. So the first segment is never charged, and a
 * later one that the account refuses is allocated anyway, which backs the connection up. */
static td_segment *add_segment(td_outbox *outbox, size_t capacity, td_account *account,
                               td_error *error) {
    size_t bytes = sizeof(td_segment) + capacity;
    td_segment *segment = NULL;
    if (outbox->last) {
        segment = td_alloc(account, bytes, error);
        if (!segment)
            outbox->overdrawn = true;
    }
    if (!segment)
        segment = td_alloc(NULL, bytes, error);
    if (!segment)
        return NULL;
    *segment = (td_segment){.capacity = capacity};
    STAILQ_INSERT_TAIL(&outbox->segments, segment, link);
    outbox->last = segment;
    return segment;
}

td_status td_outbox_copy(td_outbox *outbox, const td_writer *message, td_account *account,
                         td_error *error) {
    td_segment *last = outbox->last;
    if (!last || message->total > last->capacity - last->size) {
        size_t usual = last ? SEGMENT_BYTES : FIRST_SEGMENT_BYTES;
        last = add_segment(outbox, TD_MAX(usual, message->total), account, error);
        if (!last)
            return TD_RESOURCE_EXHAUSTED;
    }
    td_writer_copy(message, last->bytes + last->size);
    last->size += message->total;
    outbox->bytes += message->total;
    return TD_OK;
}

td_status td_outbox_take(td_outbox *outbox, td_request *request, td_account *account,
                         td_error *error) {
    if (request->reply.total <= LARGEST_COPIED_REPLY) {
        td_status status = td_outbox_copy(outbox, &request->reply, account, error);
        td_request_destroy(request);
        return status;
    }
    td_segment *segment = add_segment(outbox, 0, account, error);
    if (!segment) {
        td_request_destroy(request);
        return TD_RESOURCE_EXHAUSTED;
    }
    segment->request = request;
    outbox->bytes += request->reply.total;
    return TD_OK;
}

static void remove_first(td_outbox *outbox) {
    td_segment *first = STAILQ_FIRST(&outbox->segments);
    STAILQ_REMOVE_HEAD(&outbox->segments, link);
    if (STAILQ_EMPTY(&outbox->segments))
        td_outbox_init(outbox);
    td_request_destroy(first->request);
    td_free(first);
}

/* Lists what is next to go, leaving out empty pieces, and returns how many there are. */
static size_t gather(const td_outbox *outbox, struct iovec pieces[PIECES_AT_ONCE]) {
    size_t count = 0, bytes = 0;
    const td_segment *segment = NULL;
    STAILQ_FOREACH (segment, &outbox->segments, link)
        for (size_t i = segment->piece; i < piece_count(segment); i++) {
            if (count == PIECES_AT_ONCE || bytes == BYTES_AT_ONCE)
                return count;
            struct iovec piece = piece_of(segment, i);
            size_t sent = i == segment->piece ? segment->sent : 0;
            size_t size = TD_MIN(piece.iov_len - sent, BYTES_AT_ONCE - bytes);
            if (size > 0)
                pieces[count++] = (struct iovec){(char *)piece.iov_base + sent, size};
            bytes += size;
        }
    return count;
}

static void consume(td_outbox *outbox, size_t bytes) {
    outbox->bytes -= bytes;
    while (!STAILQ_EMPTY(&outbox->segments)) {
        td_segment *first = STAILQ_FIRST(&outbox->segments);
        size_t left = piece_of(first, first->piece).iov_len - first->sent;
        if (bytes < left) {
            first->sent += bytes;
            return;
        }
        bytes -= left;
        first->sent = 0;
        if (++first->piece == piece_count(first))
            remove_first(outbox);
    }
}

ssize_t td_outbox_send(td_outbox *outbox, td_transport *transport) {
    size_t total = 0;
    while (!STAILQ_EMPTY(&outbox->segments) && total < BYTES_AT_ONCE) {
        struct iovec pieces[PIECES_AT_ONCE];
        size_t count = gather(outbox, pieces);
        ssize_t written = td_transport_write(transport, pieces, count);
        if (written < 0)
            return -1;
        if (written == 0)
            break;
        consume(outbox, (size_t)written);
        total += (size_t)written;
    }
    return (ssize_t)total;
}

void td_outbox_clear(td_outbox *outbox) {
    while (!STAILQ_EMPTY(&outbox->segments))
        remove_first(outbox);
}
