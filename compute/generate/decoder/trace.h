/* Traces a decoder's graph for one token after a past, and splits it in two.
 *
 * The step graph is all that reads the token or the cache. It is emitted into the builder. The rest
 * are side values, such as masks, position embeddings and an encoder's keys. They follow from the
 * position and the feeds, often by way of the past's shape, so no one plan could compute them. Each
 * that the step graph reads becomes a parameter there, and is computed apart (side_graph.h).
 *
 * Shape rules know only numbers, so each node is also emitted for two made-up lengths, the probes
 * (probes.h). A value whose shapes differ between them is said to grow. The step graph has the
 * first probe's shapes, and so is good for any length only once nothing in it grows
 * (find_attention.h).
 *
 * All of it lies in the builder's arena. What cannot be traced fails with TD_UNSUPPORTED. */
#pragma once

#include "compute/generate/decoder/probes.h"

/* What a value depends on. One that depends on nothing is static, as a weight is. */
enum { TD_ON_TOKENS = 1 << 0, TD_ON_POSITION = 1 << 1, TD_ON_FEEDS = 1 << 2 };

/* What a length follows, unless that is one input, such as a past, which is given by its index. */
#define TD_FOLLOWS_POSITION SIZE_MAX
#define TD_FOLLOWS_ENCODER (SIZE_MAX - 1)
#define TD_FOLLOWS_SEVERAL (SIZE_MAX - 2)

typedef struct td_trace_value {
    unsigned depends;
    td_value *probes[TD_PROBES];
    td_value *in_step; /* NULL for a side value that the step graph has not read */
    size_t follows;

    /* Where a value that is neither static nor on the tokens comes from, unless a node computes it:
     * an input, or the shape of a growing value on the tokens. */
    const td_decoder_input *input;
    bool is_shape;

    bool is_affine;    /* each element is a length, plus or minus other lengths and a constant */
    bool is_uneven;    /* some size of its shape may not be affine, as min(length, 12) is not */
    int64_t kept;      /* it is the last so many tokens of `in_step`; or 0 */
    int64_t most_read; /* it is a past, of which some node takes only the last so many; or 0 */
    int64_t flips_at;  /* see td_flip_position */
    bool is_maximum;   /* a ReduceMax gives it */

    /* For side_graph.c. */
    size_t slot; /* 0 unless it is needed */
    bool is_read_later, has_step;
} td_trace_value;

static inline bool td_grows(const td_trace_value *value) {
    return !td_shape_equal(&value->probes[0]->shape, &value->probes[1]->shape);
}

/* A node that does not depend on the tokens. */
typedef struct td_side_node {
    const td_node *node;
    td_trace_value **operands, **outputs;
    TAILQ_ENTRY(td_side_node) link;
} td_side_node;

/* A parameter of the step graph that stands for a past or a side value. */
typedef struct td_trace_parameter {
    td_trace_value *value;
    td_trace_value *present; /* for a past */
} td_trace_parameter;

/* The first parameters of the step graph. The first two are int64 [1, 1], and the third is the
 * operand of CachedAttention. */
enum { TD_TOKEN_PARAMETER, TD_POSITION_PARAMETER, TD_ROWS_PARAMETER, TD_FIXED_PARAMETERS };

typedef struct {
    td_builder *builder;
    const td_signature *signature;
    td_value *logits; /* float32 [vocabulary] */
    TAILQ_HEAD(td_side_nodes, td_side_node) side_nodes;
    int64_t positions; /* from this one on the trace is wrong; or INT64_MAX */

    /* A node whose result was taken for a constant, since its lengths grow alike in the probes.
     * They do not if a cache keeps only a window. */
    const td_node *equates_lengths;

    /* By their place among the graph's inputs; see td_trace_parameter_of. */
    td_trace_parameter *parameters;
    size_t parameter_capacity;
    size_t slot_count; /* for side_graph.c */
} td_trace;

void td_trace_decoder(td_builder *builder, const td_signature *signature, td_trace *trace);

/* NULL if the value is no such parameter. */
const td_trace_parameter *td_trace_parameter_of(const td_trace *trace, const td_value *value);

/* Fails with TD_UNSUPPORTED, and blames the node, which may be NULL. */
_Noreturn void td_refuse_node(td_builder *builder, const td_node *node, const char *reason);
