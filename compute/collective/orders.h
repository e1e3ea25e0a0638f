/* What a server and its tensord-gloo process say to each other. Each order and each answer is one
 * packet on a socket. Orders may queue, and are answered in turn. Both have mapped a window of
 * memory: the members' last headers, by rank, and then the elements. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define TD_MAX_REPLICAS 256

/* The descriptors that the process inherits. */
enum { TD_ORDERS_FD = 3, TD_WINDOW_FD };

/* The first packet. Its answer comes once all members are connected. */
typedef struct {
    char name[256], token[1025];
    char leader[128], leader_host[256];                   /* the first is numeric */
    char host[64];                                        /* numeric; where Gloo listens */
    char certificate[1024], key[1024], authorities[1024]; /* files; empty without TLS */
    char peers[4096];                                     /* see peers.h */
    int32_t rank, size;
    int32_t isa; /* the best kernel variant that this member has */
    int64_t timeout_ms;
} td_enrolment;

typedef enum { TD_VOTE, TD_COMPARE, TD_ALL_REDUCE, TD_ALL_GATHER, TD_BROADCAST } td_collective;
typedef enum { TD_SUM, TD_LEAST, TD_GREATEST } td_reduction;

/* What must be the same on all members. It has no padding. */
typedef struct {
    uint64_t epoch, sequence;
    int32_t collective, dtype;
    int64_t option; /* a td_reduction, or the root */
    int64_t count;
    uint64_t shapes;   /* a hash */
    int64_t on_device; /* whether the elements are on a GPU */
} td_terms;

/* Members swap these before they move any elements, since Gloo aborts on counts that differ. There
 * is discord if the terms differ, or a status is not TD_OK. */
typedef struct {
    td_terms terms;
    int64_t words[16]; /* each member's own */
    int32_t status;    /* of a vote */
    char message[324];
} td_header;

/* Where the window's elements begin: a multiple of any page size. */
#define TD_HEADERS_BYTES (TD_MAX_REPLICAS * sizeof(td_header))

typedef struct {
    td_header header;
    /* How many the server has heard of. An order that was queued behind a discord is skipped. */
    uint64_t discords;
    uint64_t window_bytes;  /* that it has for elements by now */
    uint64_t offset, bytes; /* of the elements to move, if any; of an all-gather, of one share */
} td_order;

typedef struct {
    int32_t status;
    int32_t isa;       /* after enrolling: the best that all have */
    uint64_t epoch;    /* likewise */
    uint64_t discords; /* so far; the window keeps the headers of the last */
    char message[496];
} td_answer;
