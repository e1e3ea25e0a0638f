/* tensorctl stats: the server's figures as a table, JSON or Prometheus's text format.
 *
 * It knows their form and none of their names. Maps nest; in a list of maps, the strings are labels
 * of the numbers beside them; and {bounds, counts, sum} is a histogram. */
#include "client/cli/json.h"
#include "client/cli/print.h"
#include "protocol/base/text.h"

#include <ctype.h>
#include <math.h>
#include <string.h>
#include <sys/queue.h>

typedef struct sample {
    const char *labels; /* as Prometheus writes them, less the braces */
    const tensord_value *value;
    STAILQ_ENTRY(sample) link;
} sample;

/* The samples of one name, which Prometheus wants together. */
typedef struct family {
    const char *name;
    STAILQ_HEAD(, sample) samples;
    STAILQ_ENTRY(family) link;
} family;

typedef struct {
    td_cli *cli;
    STAILQ_HEAD(, family) families;
} figures;

static bool is_histogram(const tensord_value *value) {
    return tensord_get(value, "bounds") && tensord_get(value, "counts");
}

static td_status add_sample(figures *all, const char *name, const char *labels,
                            const tensord_value *value) {
    family *metric;
    STAILQ_FOREACH (metric, &all->families, link)
        if (strcmp(metric->name, name) == 0)
            break;
    if (!metric) {
        metric = td_cli_alloc(all->cli, 1, sizeof *metric);
        if (!metric)
            return TD_RESOURCE_EXHAUSTED;
        metric->name = name;
        STAILQ_INIT(&metric->samples);
        STAILQ_INSERT_TAIL(&all->families, metric, link);
    }
    sample *added = td_cli_alloc(all->cli, 1, sizeof *added);
    if (!added)
        return TD_RESOURCE_EXHAUSTED;
    *added = (sample){labels, value};
    STAILQ_INSERT_TAIL(&metric->samples, added, link);
    return TD_OK;
}

static char *put_identifier(char *at, const char *key) {
    for (; *key; key++)
        *at++ = isalnum((unsigned char)*key) ? *key : '_';
    return at;
}

static char *with_key(td_cli *cli, const char *name, const char *key) {
    char *joined = td_cli_alloc(cli, strlen(name) + strlen(key) + 2, 1);
    if (!joined)
        return NULL;
    char *at = stpcpy(joined, name);
    at = stpcpy(at, *name ? "_" : "");
    put_identifier(at, key);
    return joined;
}

static char *with_label(td_cli *cli, const char *labels, const char *key, const char *text) {
    char *joined = td_cli_alloc(cli, strlen(labels) + strlen(key) + (2 * strlen(text)) + 5, 1);
    if (!joined)
        return NULL;
    char *at = stpcpy(joined, labels);
    at = stpcpy(at, *labels ? "," : "");
    at = put_identifier(at, key);
    at = stpcpy(at, "=\"");
    for (; *text; text++) {
        if (strchr("\"\\\n", *text))
            *at++ = '\\';
        *at++ = *text == '\n' ? 'n' : *text;
    }
    *at = '"';
    return joined;
}

static td_status collect(figures *all, const char *name, const char *labels,
                         const tensord_value *value);

static td_status collect_map(figures *all, const char *name, const char *labels,
                             const tensord_value *map, bool labelled) {
    const tensord_entry *end = map->entries + map->count;
    for (const tensord_entry *entry = map->entries; labelled && entry < end; entry++) {
        if (entry->value.type != TENSORD_TYPE_STRING)
            continue;
        labels = with_label(all->cli, labels, entry->key, entry->value.string);
        if (!labels)
            return TD_RESOURCE_EXHAUSTED;
    }
    for (const tensord_entry *entry = map->entries; entry < end; entry++) {
        if (labelled && entry->value.type == TENSORD_TYPE_STRING)
            continue;
        const char *inner = with_key(all->cli, name, entry->key);
        if (!inner)
            return TD_RESOURCE_EXHAUSTED;
        TD_TRY(collect(all, inner, labels, &entry->value));
    }
    return TD_OK;
}

static td_status collect(figures *all, const char *name, const char *labels,
                         const tensord_value *value) {
    if (value->type == TENSORD_TYPE_MAP && !is_histogram(value))
        return collect_map(all, name, labels, value, false);
    if (value->type != TENSORD_TYPE_LIST)
        return value->type == TENSORD_TYPE_NIL ? TD_OK : add_sample(all, name, labels, value);
    for (const tensord_value *item = value->items; item < value->items + value->count; item++)
        if (item->type == TENSORD_TYPE_MAP)
            TD_TRY(collect_map(all, name, labels, item, true));
    return TD_OK;
}

static double total_count(const tensord_value *histogram) {
    const tensord_value *counts = tensord_get(histogram, "counts");
    double total = 0;
    for (size_t i = 0; i < tensord_length(counts); i++)
        total += tensord_as_number(&counts->items[i]);
    return total;
}

/* The upper bound of the bucket that holds the quantile. */
static double quantile_bound(const tensord_value *histogram, double quantile) {
    const tensord_value *bounds = tensord_get(histogram, "bounds");
    double left = quantile * total_count(histogram);
    for (size_t i = 0; i < tensord_length(bounds); i++) {
        left -= tensord_as_number(tensord_at(tensord_get(histogram, "counts"), i));
        if (left <= 0)
            return tensord_as_number(&bounds->items[i]);
    }
    return INFINITY;
}

static void print_row(const char *name, const sample *row, int width) {
    int used = printf("%s%s", name, *row->labels ? " " : "");
    td_print_gap(stdout, used + td_print_text(stdout, row->labels), width);
    if (is_histogram(row->value)) {
        double count = total_count(row->value);
        printf("count %.0f", count);
        if (count > 0)
            printf(", mean %.3g, p50 <= %.3g, p99 <= %.3g",
                   tensord_as_number(tensord_get(row->value, "sum")) / count,
                   quantile_bound(row->value, 0.5), quantile_bound(row->value, 0.99));
    } else if (strstr(name, "bytes") && !isnan(tensord_as_number(row->value))) {
        td_print_bytes(stdout, tensord_as_number(row->value));
    } else {
        td_print_value(stdout, row->value);
    }
    putchar('\n');
}

static void print_table(const figures *all) {
    const family *each;
    const sample *row;
    size_t width = 0;
    STAILQ_FOREACH (each, &all->families, link)
        STAILQ_FOREACH (row, &each->samples, link)
            width = TD_MAX(width, strlen(each->name) + 1 + strlen(row->labels));
    STAILQ_FOREACH (each, &all->families, link)
        STAILQ_FOREACH (row, &each->samples, link)
            print_row(each->name, row, (int)TD_MIN(width, 72));
}

static void print_metric(const char *name, const char *suffix, const char *labels, double number) {
    printf("tensord_%s%s%s%s%s %.15g\n", name, suffix, *labels ? "{" : "", labels,
           *labels ? "}" : "", number);
}

static td_status print_buckets(td_cli *cli, const char *name, const sample *row) {
    const tensord_value *bounds = tensord_get(row->value, "bounds");
    double seen = 0, total = total_count(row->value);
    for (size_t i = 0; i <= tensord_length(bounds); i++) {
        char bound[32] = "+Inf";
        bool last = i == tensord_length(bounds);
        if (!last) {
            snprintf(bound, sizeof bound, "%.15g", tensord_as_number(&bounds->items[i]));
            seen += tensord_as_number(tensord_at(tensord_get(row->value, "counts"), i));
        }
        const char *labels = with_label(cli, row->labels, "le", bound);
        if (!labels)
            return TD_RESOURCE_EXHAUSTED;
        print_metric(name, "_bucket", labels, last ? total : seen);
    }
    print_metric(name, "_sum", row->labels, tensord_as_number(tensord_get(row->value, "sum")));
    print_metric(name, "_count", row->labels, total);
    return TD_OK;
}

/* A string becomes a label of a metric that is always 1. */
static td_status print_family(td_cli *cli, const family *metric) {
    const char *name = metric->name;
    const sample *row = STAILQ_FIRST(&metric->samples);
    const char *suffix = tensord_as_string(row->value) ? "_info" : "";
    const char *type = td_ends_with(name, "_total") ? "counter" : "gauge";
    if (is_histogram(row->value))
        type = "histogram";
    printf("# TYPE tensord_%s%s %s\n", name, suffix, type);
    STAILQ_FOREACH (row, &metric->samples, link) {
        const tensord_value *value = row->value;
        if (is_histogram(value)) {
            TD_TRY(print_buckets(cli, name, row));
        } else if (value->type == TENSORD_TYPE_STRING) {
            const char *labels = with_label(cli, row->labels, name, value->string);
            if (!labels)
                return TD_RESOURCE_EXHAUSTED;
            print_metric(name, suffix, labels, 1);
        } else {
            print_metric(name, "", row->labels,
                         value->type == TENSORD_TYPE_BOOLEAN ? value->boolean
                                                             : tensord_as_number(value));
        }
    }
    return TD_OK;
}

td_status td_command_stats(td_cli *cli) {
    const tensord_value *result;
    TD_TRY(td_cli_connect(cli));
    TD_TRY(td_cli_call(cli, "server.stats", tensord_nil(), &result));
    if (cli->options.json)
        return td_json_write(cli, result, NULL);
    figures all = {cli};
    STAILQ_INIT(&all.families);
    TD_TRY(collect(&all, "", "", result));
    if (!cli->options.prometheus) {
        print_table(&all);
        return TD_OK;
    }
    const family *each;
    STAILQ_FOREACH (each, &all.families, link)
        TD_TRY(print_family(cli, each));
    return TD_OK;
}
