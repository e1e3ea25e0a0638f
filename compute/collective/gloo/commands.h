/* What a server and its tensord-gloo process say to each other. Each command and each reply is one
 * packet on a socket. Commands may queue, and get their replies in turn. The two also share memory,
 * which holds each member's last header, by rank, and then the elements of the collectives. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define TD_MAX_REPLICAS 256

/* The descriptors that the process inherits. */
enum { TD_COMMANDS_FD = 3, TD_SHARED_MEMORY_FD };

/* The first packet. The reply comes once all members are connected. */
typedef struct {
    char name[256], token[1025];
    char leader[128], leader_host[256];                   /* the first is numeric */
    char host[64];                                        /* numeric; where Gloo listens */
    char certificate[1024], key[1024], authorities[1024]; /* files; empty without TLS */
    char peers[4096];                                     /* see peers.h */
    int32_t rank, size;
    int32_t isa; /* the best kernel variant that this member has */
    int64_t timeout_ms;
} td_join_command;

typedef enum { TD_VOTE, TD_COMPARE, TD_ALL_REDUCE, TD_ALL_GATHER, TD_BROADCAST } td_collective;
typedef enum { TD_SUM, TD_LEAST, TD_GREATEST } td_group_reduction;

/* What must be the same on all members of a collective. It has no padding, so memcmp compares it.
 */
typedef struct {
    uint64_t epoch, sequence;  /* which group, and which of its collectives */
    int32_t collective, dtype; /* a td_collective and a td_dtype */
    int64_t option;            /* a td_group_reduction, or the root */
    int64_t count;             /* of elements */
    uint64_t shapes;           /* a hash */
    int64_t on_device;         /* whether the elements are on a GPU */
} td_terms;

/* Members swap these before they move any elements, since Gloo aborts on counts that differ. There
 * is a mismatch if the terms differ, or a status is not TD_OK. */
typedef struct {
    td_terms terms;
    int64_t words[16]; /* each member's own; see td_group_compare */
    int32_t status;    /* of a vote */
    char message[324];
} td_collective_header;

/* Where the elements begin in the shared memory: a multiple of any page size. */
#define TD_HEADERS_BYTES (TD_MAX_REPLICAS * sizeof(td_collective_header))

/* One collective: swap headers, and unless they mismatch, move the elements in place. */
typedef struct {
    td_collective_header header;
    /* How many the server had heard of when it sent this. If the process has met more, the command
     * belongs to a run that has already failed, and is skipped. */
    uint64_t mismatches;
    uint64_t shared_bytes;  /* the current size of the shared memory, without the headers */
    uint64_t offset, bytes; /* of the elements to move, if any; of an all-gather, of one share */
} td_gloo_command;

typedef struct {
    int32_t status;
    int32_t isa;         /* after joining: the best that all have */
    uint64_t epoch;      /* likewise */
    uint64_t mismatches; /* so far; the shared memory keeps the headers of the last */
    char message[496];
} td_gloo_reply;
