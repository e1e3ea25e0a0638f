/* The graph that is being exported, and what the exporter's files share; export.c says how they
 * work together.
 *
 * The engine's own graphs have numbers for sizes, and an exported one must serve any sizes. So here
 * a value only has an example: the value that it would be in a builder, for made-up sizes. Rules
 * may read an example's dtype, and its sizes only if the value is fixed. Its rank is a guess if an
 * input has no shape, or if it depends on sizes, so no result may depend on that rank.
 *
 * All of this runs within td_build, on the exporter's builder. So a failure jumps out, and all
 * memory is the builder's. */
#pragma once

#include "compute/adapt/merge.h"
#include "compute/core/schema.h"
#include "compute/graph/builder/driver.h"

#include <sys/queue.h>

typedef struct td_export_node td_export_node;
typedef struct td_export_graph td_export_graph;

typedef struct {
    td_value *example; /* sized; of an array, an example of an item */
    bool is_array;
    bool is_fixed;            /* it follows from weights alone, so the example's sizes are true */
    td_tensor *elements;      /* of a constant or an unmerged weight, else NULL; maybe packed */
    td_export_node *producer; /* NULL for an input or an initializer */

    const char *name;  /* NULL for one that a rule made */
    bool is_name_kept; /* the name is unique, and no longer only a wish */
    int needed_in;     /* the last round of pruning that found it needed */
} td_export_value;

struct td_export_node {
    const td_op *op;
    const td_attr *attrs; /* checked; the `loaded` of a graph is its td_export_graph */
    const td_attr *given; /* unchecked: only these are written */
    td_attr old_attr;     /* one more, that only an older opset has; or none */
    td_export_value **inputs, **outputs; /* in schema order, with NULL for an absent one */
    size_t input_count, output_count;
    const char *name;
    const td_node *origin; /* the client's node that it came from, or NULL */
    const char *obstacle;  /* why no opset has this node, or NULL */
    TAILQ_ENTRY(td_export_node) link;
};

struct td_export_graph {
    TAILQ_HEAD(td_export_nodes, td_export_node) nodes; /* producers before their readers */
    td_export_value **inputs, **outputs;
    td_port *input_ports, *output_ports; /* whose names are ignored */
    size_t input_count, output_count;
};

typedef struct td_export_weight {
    td_export_value *value;
    td_merge source; /* without an adapter, only its `weight` is set */
    STAILQ_ENTRY(td_export_weight) link;
} td_export_weight;

typedef struct {
    td_builder builder;     /* of the examples */
    td_export_graph *graph; /* that nodes are appended to */
    const td_node *origin;  /* that is being translated, or NULL */
    STAILQ_HEAD(, td_export_weight) initializers;
    td_map large_constants;   /* their initializers, by the tensors' addresses in print */
    td_map names, node_names; /* the sets of those that are taken */
    size_t node_count;
    int depth, pruning_round;
} td_exporter;

static inline td_dtype td_export_dtype(const td_export_value *value) {
    return value->example->dtype;
}

static inline int td_export_rank(const td_export_value *value) {
    return value->example->shape.rank;
}

/* Whether the node's op is among `ops`, such as "Add|Sub". */
static inline bool td_export_is(const td_export_node *node, const char *ops) {
    return td_is_one_of(node->op->name, ops);
}

/* nodes.c */

void td_exporter_init(td_exporter *x, td_job *job);
void td_exporter_clear(td_exporter *x);

/* Fails with TD_UNSUPPORTED, and names the client's node if there is one. */
_Noreturn void td_export_refuse(td_exporter *x, const td_node *origin, const char *format, ...)
    TD_PRINTF(3, 4);

/* A value of that type that nothing makes yet. */
td_export_value *td_export_new_value(td_exporter *x, td_dtype dtype, td_shape shape);

/* A node that is in no graph yet. All its operands are absent. */
td_export_node *td_export_new_node(td_exporter *x, const td_op *op, size_t input_count,
                                   size_t output_count);

/* Appends a node, whose outputs are set, to the current graph. */
void td_export_append(td_exporter *x, td_export_node *node);

/* Gives the node that attribute, in place of any of its name. TD_ATTR_ABSENT removes one. */
void td_export_set_attr(td_exporter *x, td_export_node *node, td_attr attr);

/* Both take a tensor of any kind. The second makes an initializer only of a large one. */
td_export_value *td_export_initializer(td_exporter *x, td_tensor *tensor);
td_export_value *td_export_constant(td_exporter *x, td_tensor *tensor);

/* An initializer that is computed only when it is read. */
td_export_value *td_export_merged_weight(td_exporter *x, const td_merge *merge);

td_export_value *td_export_scalar(td_exporter *x, td_dtype dtype, double number);
td_export_value *td_export_list(td_exporter *x, const int64_t *items, size_t count);
#define TD_EXPORT_LIST(x, ...)                                                                     \
    td_export_list(x, (int64_t[]){__VA_ARGS__}, TD_COUNT_OF(((int64_t[]){__VA_ARGS__})))

/* Appends a node as it is, and returns its first output. The macros are like TD_OP and TD_OP_WITH.
 */
td_export_value *td_export_emit(td_exporter *x, const char *op, const td_attr *attrs,
                                td_export_value *const *inputs, size_t input_count);
#define TD_EXPORT_WITH(x, op, attrs, ...)                                                          \
    td_export_emit(x, op, attrs, (td_export_value *[]){__VA_ARGS__},                               \
                   TD_COUNT_OF(((td_export_value *[]){__VA_ARGS__})))
#define TD_EXPORT(x, op, ...) TD_EXPORT_WITH(x, op, NULL, __VA_ARGS__)

/* Returns `value` itself if it has that dtype. */
td_export_value *td_export_cast(td_exporter *x, td_export_value *value, td_dtype dtype);

/* examples.c */

/* Gives an example to each output of a node that holds no graph. */
void td_export_find_examples(td_exporter *x, const td_export_node *node);

/* lower.c */

/* Appends nodes that compute what `node` does, which may be that node itself, and stores their
 * results in `outputs`. The node's outputs have their examples. */
void td_export_lower(td_exporter *x, td_export_node *node, td_export_value **outputs);

/* translate.c */

/* `variables` are in the order of the graph's, and `merges` is as td_merge_adapters left it. */
td_export_graph *td_export_translate(td_exporter *x, const td_loaded_graph *source,
                                     const td_binding *variables, const td_map *merges);

/* prune.c */

void td_export_prune(td_exporter *x, td_export_graph *graph);

/* opsets.c */

/* Whether a file is to have that attribute of the node. */
bool td_export_writes_attr(const td_export_node *node, const td_attr *attr);

/* Returns the lowest that has all the nodes, and puts them into the form that they have there. */
int td_export_choose_opset(td_exporter *x, td_export_graph *graph);

/* describe.c */

typedef struct {
    td_graph_desc desc;
    td_merge *weights; /* the source of each of its variables */
    int opset;
} td_export_description;

void td_export_describe(td_exporter *x, const td_loaded_graph *source, td_export_graph *graph,
                        td_export_description *result);
