#include "server/net/outbox.h"

#define FIRST_PARCEL_BYTES 768
#define PARCEL_BYTES ((size_t)32 << 10)
#define PIECES_AT_ONCE 64
#define BYTES_AT_ONCE ((size_t)2 << 20)

/* Either copied bytes, or the pieces of a request's reply. */
typedef struct td_parcel {
    struct td_parcel *next;
    td_request *request;
    size_t piece, sent; /* the first piece with something left, and how much of it has gone */
    size_t size, capacity;
    char bytes[];
} parcel;

static size_t piece_count(const parcel *of) {
    return of->request ? td_writer_piece_count(&of->request->reply) : 1;
}

static struct iovec piece_of(const parcel *of, size_t index) {
    return of->request ? td_writer_piece(&of->request->reply, index)
                       : (struct iovec){(char *)of->bytes, of->size};
}

static parcel *add_parcel(td_outbox *outbox, size_t capacity, td_account *account,
                          td_error *error) {
    parcel *made = outbox->first ? td_alloc(account, sizeof *made + capacity, error) : NULL;
    if (!made) {
        /* Every request is answered, even a full session's. */
        outbox->overdrawn = outbox->first != NULL;
        if (!(made = td_alloc(NULL, sizeof *made + capacity, error)))
            return NULL;
    }
    *made = (parcel){.capacity = capacity};
    *(outbox->last ? &outbox->last->next : &outbox->first) = made;
    return outbox->last = made;
}

td_status td_outbox_copy(td_outbox *outbox, const td_writer *message, td_account *account,
                         td_error *error) {
    parcel *last = outbox->last;
    if (!last || message->total > last->capacity - last->size) {
        size_t usual = last ? PARCEL_BYTES : FIRST_PARCEL_BYTES;
        if (!(last = add_parcel(outbox, TD_MAX(usual, message->total), account, error)))
            return TD_RESOURCE_EXHAUSTED;
    }
    td_writer_copy(message, last->bytes + last->size);
    last->size += message->total;
    outbox->bytes += message->total;
    return TD_OK;
}

td_status td_outbox_take(td_outbox *outbox, td_request *request, td_account *account,
                         td_error *error) {
    if (request->reply.total <= PARCEL_BYTES / 2) {
        td_status status = td_outbox_copy(outbox, &request->reply, account, error);
        td_request_destroy(request);
        return status;
    }
    parcel *made = add_parcel(outbox, 0, account, error);
    if (!made) {
        td_request_destroy(request);
        return TD_RESOURCE_EXHAUSTED;
    }
    made->request = request;
    outbox->bytes += request->reply.total;
    return TD_OK;
}

static void remove_first(td_outbox *outbox) {
    parcel *first = outbox->first;
    outbox->first = first->next;
    if (!outbox->first)
        *outbox = (td_outbox){0};
    td_request_destroy(first->request);
    td_free(first);
}

/* Lists what is next to go, leaving out empty pieces. */
static size_t gather(const td_outbox *outbox, struct iovec *pieces, size_t *bytes) {
    size_t count = 0;
    for (const parcel *from = outbox->first; from; from = from->next)
        for (size_t i = from->piece; i < piece_count(from); i++) {
            if (count == PIECES_AT_ONCE || *bytes == BYTES_AT_ONCE)
                return count;
            struct iovec piece = piece_of(from, i);
            size_t sent = i == from->piece ? from->sent : 0;
            size_t size = TD_MIN(piece.iov_len - sent, BYTES_AT_ONCE - *bytes);
            if (size > 0)
                pieces[count++] = (struct iovec){(char *)piece.iov_base + sent, size};
            *bytes += size;
        }
    return count;
}

static void consume(td_outbox *outbox, size_t bytes) {
    outbox->bytes -= bytes;
    for (parcel *first = NULL; (first = outbox->first);) {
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
    while (outbox->first && total < BYTES_AT_ONCE) {
        struct iovec pieces[PIECES_AT_ONCE];
        size_t offered = 0, count = gather(outbox, pieces, &offered);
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
    while (outbox->first)
        remove_first(outbox);
}
