#include "server/tenancy/statistics.h"

const double td_latency_bounds[TD_LATENCY_BOUNDS] = {
    25e-6, 100e-6, 250e-6, 500e-6, 0.001, 0.0025, 0.005, 0.01, 0.025,
    0.05,  0.1,    0.25,   0.5,    1,     2.5,    5,     10,   60,
};

void td_statistics_record(td_statistics *statistics, size_t method, td_status status,
                          uint64_t nanoseconds) {
    statistics->errors[status] += status != TD_OK;
    if (method == TD_NO_METHOD)
        return;
    size_t bucket = 0;
    td_method_statistics *counts = &statistics->methods[method];
    double seconds = (double)nanoseconds / 1e9;
    while (bucket < TD_LATENCY_BOUNDS && seconds > td_latency_bounds[bucket])
        bucket++;
    counts->count++;
    counts->errors += status != TD_OK;
    counts->nanoseconds += nanoseconds;
    counts->buckets[bucket]++;
}

void td_statistics_add(td_statistics *total, const td_statistics *part) {
    for (size_t i = 0; i < TD_STATUS_COUNT; i++)
        total->errors[i] += part->errors[i];
    for (size_t i = 0; i < TD_MAX_METHODS; i++) {
        td_method_statistics *sum = &total->methods[i];
        sum->count += part->methods[i].count;
        sum->errors += part->methods[i].errors;
        sum->nanoseconds += part->methods[i].nanoseconds;
        for (size_t bucket = 0; bucket <= TD_LATENCY_BOUNDS; bucket++)
            sum->buckets[bucket] += part->methods[i].buckets[bucket];
    }
}
