/* Counts of a tenant's answered requests. Loop thread only. */
#pragma once

#include "server/rpc/method.h"

#define TD_LATENCY_BOUNDS 18

/* Upper bounds of the latency buckets, in seconds. One more bucket takes the rest. */
extern const double td_latency_bounds[TD_LATENCY_BOUNDS];

typedef struct {
    uint64_t count, errors, nanoseconds;
    uint64_t buckets[TD_LATENCY_BOUNDS + 1];
} td_method_statistics;

/* Zeroed, it is empty. */
typedef struct td_statistics {
    td_method_statistics methods[TD_MAX_METHODS]; /* in the order of td_method_list */
    uint64_t errors[TD_STATUS_COUNT];
} td_statistics;

/* `method` is NULL for a request that named none. */
void td_statistics_record(td_statistics *statistics, const td_method *method, td_status status,
                          uint64_t nanoseconds);

void td_statistics_add(td_statistics *total, const td_statistics *part);
