/* tensorctl bench: a thread for each connection, each with one request in flight. */
#include "client/cli/compare.h"
#include "client/cli/json.h"
#include "client/cli/model.h"
#include "client/cli/print.h"
#include "protocol/dtype.h"

#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

/* Latencies are counted in buckets 1% apart, from a microsecond to hours. */
#define BUCKET_RATIO 1.01
#define SHORTEST_S 1e-6
enum { BUCKETS = 2400, MAX_CONNECTIONS = 10000, STACK_BYTES = 512 << 10 };

typedef struct {
    tensord_value arguments;
    double end;
    atomic_bool aborted;
    _Atomic int64_t buckets[BUCKETS];
} benchmark;

typedef struct {
    benchmark *shared;
    pthread_t thread;
    tensord_client *client;
    int64_t failures;
    td_status status; /* of the first failure */
    td_error error;
} worker;

static void *work(void *argument) {
    worker *self = argument;
    benchmark *shared = self->shared;
    double now = td_seconds();
    do {
        double sent = now;
        tensord_status status = tensord_call(self->client, "graph.run", shared->arguments, NULL);
        now = td_seconds();
        if (status == TENSORD_OK) {
            double bucket = log((now - sent) / SHORTEST_S) / log(BUCKET_RATIO);
            shared->buckets[(int)fmin(fmax(round(bucket), 0), BUCKETS - 1)]++;
        } else if (self->failures++ == 0) {
            self->status = td_client_status(self->client, status, &self->error);
        }
        if (status == TENSORD_UNAVAILABLE)
            break;
    } while (now < shared->end && !shared->aborted && !td_interrupted());
    return NULL;
}

static double percentile_ms(const benchmark *shared, int64_t count, double fraction) {
    int bucket = 0;
    for (int64_t seen = 0; bucket < BUCKETS - 1; bucket++) {
        seen += shared->buckets[bucket];
        if ((double)seen >= fraction * (double)count)
            break;
    }
    return count ? SHORTEST_S * pow(BUCKET_RATIO, bucket) * 1e3 : NAN;
}

static td_status report(td_cli *cli, const benchmark *shared, const worker *workers,
                        double seconds) {
    int64_t count = 0, failures = 0, connections = cli->options.connections;
    const worker *failed = NULL;
    for (int bucket = 0; bucket < BUCKETS; bucket++)
        count += shared->buckets[bucket];
    for (const worker *each = workers; each < workers + connections; each++) {
        failures += each->failures;
        if (each->failures)
            failed = each;
    }
    double rate = (double)count / seconds;
    double p50 = percentile_ms(shared, count, 0.5), p90 = percentile_ms(shared, count, 0.9);
    double p99 = percentile_ms(shared, count, 0.99), max = percentile_ms(shared, count, 1);
    if (cli->options.json) {
        tensord_value latency = TENSORD_MAP({"p50", tensord_real(p50)}, {"p90", tensord_real(p90)},
                                            {"p99", tensord_real(p99)}, {"max", tensord_real(max)});
        tensord_value figures = TENSORD_MAP(
            {"connections", tensord_integer(connections)}, {"seconds", tensord_real(seconds)},
            {"requests", tensord_integer(count)}, {"failures", tensord_integer(failures)},
            {"requests_per_s", tensord_real(rate)}, {"latency_ms", latency});
        TD_TRY(td_json_write(cli, &figures, NULL));
    } else {
        printf("%" PRId64 " requests in %.2f s from %" PRId64 " connections: %.1f a second\n",
               count, seconds, connections, rate);
        printf("latency in ms: p50 %.3g, p90 %.3g, p99 %.3g, max %.3g\n", p50, p90, p99, max);
    }
    if (failed)
        return TD_FAIL(&cli->error, failed->status, "%" PRId64 " requests failed, such as: %s",
                       failures, failed->error.message);
    return TD_OK;
}

static td_status run_workers(td_cli *cli, benchmark *shared, worker *workers) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    double start = td_seconds();
    shared->end = start + cli->options.duration;
    int64_t started = 0;
    while (started < cli->options.connections &&
           pthread_create(&workers[started].thread, &attributes, work, &workers[started]) == 0)
        started++;
    pthread_attr_destroy(&attributes);
    shared->aborted = started < cli->options.connections;
    for (int64_t i = 0; i < started; i++)
        pthread_join(workers[i].thread, NULL);
    if (shared->aborted)
        return TD_FAIL(&cli->error, TD_RESOURCE_EXHAUSTED, "only %" PRId64 " threads started",
                       started);
    return report(cli, shared, workers, td_seconds() - start);
}

static td_status measure(td_cli *cli, const char *name, tensord_value feeds) {
    benchmark *shared = td_cli_alloc(cli, 1, sizeof *shared);
    worker *workers = td_cli_alloc(cli, (size_t)cli->options.connections, sizeof *workers);
    if (!shared || !workers)
        return TD_RESOURCE_EXHAUSTED;
    shared->arguments = TENSORD_MAP({"graph", tensord_string(name)}, {"feeds", feeds},
                                    {"ordered", tensord_boolean(false)});
    /* Once beforehand, so that planning is not timed and a bad input fails once. */
    td_status status = td_cli_call(cli, "graph.run", shared->arguments, NULL);
    for (int64_t i = 0; status == TD_OK && i < cli->options.connections; i++) {
        workers[i].shared = shared;
        status = td_cli_connect_again(cli, &workers[i].client, &cli->error);
    }
    if (status == TD_OK)
        status = run_workers(cli, shared, workers);
    for (int64_t i = 0; i < cli->options.connections; i++)
        tensord_close(workers[i].client);
    return status;
}

/* For an input without a file. A one is valid as an index, as a mask and as a number. */
static td_status fill_with_ones(td_cli *cli, td_cli_input *input) {
    tensord_tensor *tensor = &input->tensor;
    if (!input->has_shape || !tensor->dtype)
        return TD_FAIL(&cli->error, TD_INVALID_ARGUMENT,
                       "the model needs --shape %s=SIZES, or --input %s=FILE.npy", input->name,
                       input->name);
    size_t count = tensord_element_count(tensor);
    char *ones = td_cli_alloc(cli, count, 1);
    char *data = td_cli_alloc(cli, count, tensord_dtype_size(tensor->dtype));
    if (!ones || !data)
        return TD_RESOURCE_EXHAUSTED;
    memset(ones, 1, count);
    td_convert(data, (td_dtype)tensor->dtype, ones, TD_UINT8, count);
    tensor->data = data;
    return TD_OK;
}

static td_status report_errors(td_cli *cli, const td_cli_model *model, tensord_value feeds) {
    const tensord_value *result;
    TD_TRY(td_cli_call(cli, "graph.run",
                       TENSORD_MAP({"graph", tensord_string(model->name)}, {"feeds", feeds}),
                       &result));
    return td_report_errors(cli, model->source, feeds, tensord_nil(), result);
}

td_status td_command_bench(td_cli *cli) {
    if (cli->options.connections > MAX_CONNECTIONS)
        return TD_FAIL(&cli->error, TD_INVALID_ARGUMENT, "--connections is at most %d",
                       MAX_CONNECTIONS);
    td_cli_model model;
    td_cli_inputs inputs;
    tensord_value feeds;
    TD_TRY(td_cli_model_open(cli, &model));
    TD_TRY(td_cli_inputs_read(cli, &model, &inputs));
    for (size_t i = 0; i < inputs.count; i++)
        if (!inputs.items[i].tensor.data)
            TD_TRY(fill_with_ones(cli, &inputs.items[i]));
    TD_TRY(td_cli_feeds(cli, inputs, &feeds));
    if (model.source && cli->options.inputs.count > 0)
        TD_TRY(report_errors(cli, &model, feeds));
    td_catch_interrupts();
    if (!model.is_own)
        return measure(cli, model.name, feeds);

    /* It is published meanwhile, so that the connections share one copy of the weights. */
    const char *published;
    TD_TRY(td_cli_fresh_name(cli, &published));
    TD_TRY(td_cli_call(
        cli, "graph.publish",
        TENSORD_MAP({"graph", tensord_string(model.name)}, {"name", tensord_string(published)}),
        NULL));
    td_status status = measure(cli, published, feeds);
    tensord_status withdrawn = tensord_call(cli->client, "graph.unpublish",
                                            TENSORD_MAP({"name", tensord_string(published)}), NULL);
    TD_TRY(status);
    return td_client_status(cli->client, withdrawn, &cli->error);
}
