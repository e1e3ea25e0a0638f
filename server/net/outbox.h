/* What a connection has yet to send, as a list of segments. Small replies are copied into shared
 * segments, so that a pipeline's go out in one write. A large reply is sent straight from its
 * tensors, and its segment owns the request until then. Loop thread only. */
#pragma once

#include "server/net/transport.h"
#include "server/rpc/request.h"

typedef struct {
    STAILQ_HEAD(, td_segment) segments;
    struct td_segment *last; /* or NULL */
    size_t bytes;
    bool overdrawn; /* it holds memory that its account had no room for */
} td_outbox;

void td_outbox_init(td_outbox *outbox);

/* Copies a message. What waits behind the first segment is charged to `account`. */
TD_MUST_USE td_status td_outbox_copy(td_outbox *outbox, const td_writer *message,
                                     td_account *account, td_error *error);

/* Adds the request's reply, and takes over the request, even on failure. */
TD_MUST_USE td_status td_outbox_take(td_outbox *outbox, td_request *request, td_account *account,
                                     td_error *error);

/* Writes until the socket is full, or for about a millisecond. Returns the bytes written, or -1 if
 * the connection is over. */
ssize_t td_outbox_send(td_outbox *outbox, td_transport *transport);

void td_outbox_clear(td_outbox *outbox);
