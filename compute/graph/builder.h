/* The one interface through which expansions, gradient rules and passes emit ops.
 *
 * Each op is checked and sized as it is emitted. One whose operands are small constants runs at
 * once, which is what folds shape arithmetic away; the rest are appended to the builder's graph.
 * Eager execution is the same, with its tensors as constants (compute/exec/eager.h).
 *
 * Nothing here returns a failure: it jumps back to td_build, which returns it. So rules read like
 * their formulas, and must hold nothing but what the builder gave them. One job at a time. */
#pragma once

#include "compute/core/target.h"
#include "compute/graph/graph.h"

#include <setjmp.h>

struct td_builder {
    td_job *job;
    td_error *error;
    td_arena arena; /* holds the graph */
    td_graph graph;
    td_target target; /* the job's, unless the caller changes it before it builds */
    td_value *random; /* the int64[2] state that td_random_key draws from, or NULL */

    td_dtype product_dtype; /* what float32 products are narrowed to, or TD_NO_DTYPE */

    /* Given to new nodes; see td_builder_emit_for. */
    const td_node *origin;
    const char *fusion;
    size_t order;

    /* The rest is the builder's own. */
    jmp_buf *failure;
    td_status status;
    struct td_held *held;
    const td_node *blamed; /* the client's node that is being emitted, on `blamed_inputs` */
    td_value *const *blamed_inputs;
    size_t held_bytes, emitted;
    uint64_t key_path, keys_drawn;
    void *types; /* behind td_node_call */
    size_t type_capacity;
    int depth;
};

void td_builder_init(td_builder *builder, td_job *job);

/* Frees the graph, and releases its constants. */
void td_builder_clear(td_builder *builder);

/* Calls `build`, the only place from which the functions below may be called. It may nest. */
TD_MUST_USE td_status td_build(td_builder *builder, void (*build)(td_builder *, void *context),
                               void *context);

_Noreturn void td_build_fail(td_builder *builder, td_status status, const char *format, ...)
    TD_PRINTF(3, 4);

/* Fails unless the status is TD_OK; the message is already in `builder->error`. */
void td_build_check(td_builder *builder, td_status status);

/* Zeroed memory that lasts as long as the graph. */
void *td_build_alloc(td_builder *builder, size_t count, size_t size);

/* Until the next call, new nodes take the place and origin of `node`, and `fusion` as a label. */
void td_builder_emit_for(td_builder *builder, const td_node *node, const char *fusion);

/* Makes `values` the graph's outputs, and tidies it. */
void td_set_outputs(td_builder *builder, td_value *const *values, size_t count);

/* A value that is bound when the graph runs, of the type of `like`, or unsized if that is NULL. It
 * becomes the next of the graph's inputs. `like` is not row-sparse. */
td_value *td_parameter(td_builder *builder, const td_tensor *like);

/* A constant of any kind. The builder retains the tensor. */
td_value *td_constant(td_builder *builder, td_tensor *tensor);
td_value *td_constant_data(td_builder *builder, td_dtype dtype, td_shape shape, const void *data);
td_value *td_scalar(td_builder *builder, td_dtype dtype, double value);
td_value *td_int_list(td_builder *builder, const int64_t *items, size_t count); /* int64[count] */
#define TD_INT_LIST(builder, ...)                                                                  \
    td_int_list(builder, (int64_t[]){__VA_ARGS__}, TD_COUNT_OF(((int64_t[]){__VA_ARGS__})))

/* A constant whose readers are never folded, so that a gradient can be traced back to it. */
td_value *td_traced(td_builder *builder, td_tensor *tensor);

/* Whether the value is a constant with one element, and if so which. */
bool td_is_scalar(const td_value *value, double *scalar);

/* The node that produces `value` if it is of that op and static, else NULL. */
static inline const td_node *td_static_producer(const td_value *value, const char *op) {
    const td_node *node = td_produced_by(value, op);
    return node && td_node_is_static(node) ? node : NULL;
}

/* Emits an op. Inputs are in schema order, with NULL for an absent one. `attrs` is checked and
 * copied, and may be another node's list if this op has each attribute that is present there. */
void td_emit_many(td_builder *builder, const char *op, const td_attr *attrs,
                  td_value *const *inputs, size_t input_count, td_value **outputs,
                  size_t output_count);

/* Emits an op and returns its first output. */
td_value *td_emit(td_builder *builder, const char *op, const td_attr *attrs,
                  td_value *const *inputs, size_t input_count);

/* TD_OP(b, "Mul", x, y), or TD_OP_WITH(b, "Softmax", TD_ATTRS(TD_INT("axis", 1)), x). The order in
 * which C evaluates nested calls is unspecified, so emit effects and random ops one by one. */
#define TD_VALUES(...) (td_value *[]){__VA_ARGS__}, TD_COUNT_OF(((td_value *[]){__VA_ARGS__}))
#define TD_OP_WITH(builder, op, attrs, ...) td_emit(builder, op, attrs, TD_VALUES(__VA_ARGS__))
#define TD_OP(builder, op, ...) td_emit(builder, op, NULL, TD_VALUES(__VA_ARGS__))

/* Emits a node of another graph again, on `operands`: its inputs, captures and key. `outputs` gets
 * one value for each of the node's, NULL where that is absent. */
void td_emit_again(td_builder *builder, const td_node *node, td_value *const *operands,
                   td_value **outputs);

/* Emits all of a loaded graph. `captures` stand for its own. */
void td_inline(td_builder *builder, const td_graph *graph, td_value *const *inputs,
               size_t input_count, td_value *const *captures, td_value **outputs,
               size_t output_count);

/* The same, given a value by id for each input, variable and capture of `graph`; fills in the rest.
 * If `needed` is given, only nodes whose id is marked there are emitted. */
void td_inline_into(td_builder *builder, const td_graph *graph, td_value **values,
                    const bool *needed);

/* Expands the TD_OP_LATE nodes of the builder's graph; false if there was none. */
bool td_expand_late(td_builder *builder);

/* An int64[2] key for a counter-based generator, different for each call and each run. */
td_value *td_random_key(td_builder *builder);

/* Shorthands for sized values. Each returns `x` itself when there is nothing to do. */
td_value *td_reshape(td_builder *builder, td_value *x, td_shape shape); /* emits a View */
td_value *td_cast(td_builder *builder, td_value *x, td_dtype dtype);
td_value *td_transpose(td_builder *builder, td_value *x, const int64_t *permutation);
td_value *td_broadcast_to(td_builder *builder, td_value *x, td_shape shape);
td_value *td_sum_to(td_builder *builder, td_value *x, td_shape shape); /* undoes a broadcast */
td_value *td_slice(td_builder *builder, td_value *x, int axis, int64_t start, int64_t end);
td_value *td_filled(td_builder *builder, td_dtype dtype, td_shape shape, double value);

/* The dense [height, ...] value whose rows `rows` (int64[n], each in [0, height)) are the sums of
 * those of `values` ([n, ...]), and whose other rows are zero: a FromRows node with those two
 * inputs. It is never computed if all that reads it can stay sparse: scaling it, adding two of
 * them, adding it to or subtracting it from a dense value (AddRows), or being an output. */
td_value *td_from_rows(td_builder *builder, td_value *rows, td_value *values, int64_t height);

/* The rest is for the builder's own files, and for the compiler. */

void td_builder_tidy(td_builder *builder);

/* As td_emit_again, but an error lists the types of `described` in place of the operands'. */
void td_emit_again_as(td_builder *builder, const td_node *source, td_value *const *operands,
                      td_value *const *described, td_value **outputs);

/* A value of that type, or unsized, that is nobody's output or input yet. */
td_value *td_new_value(td_builder *builder, const td_tensor *type);

/* Both take over the caller's reference. The constant is of the tensor as it is, never FromRows. */
void td_builder_hold(td_builder *builder, td_tensor *tensor);
td_value *td_constant_taken(td_builder *builder, td_tensor *tensor);

/* The output of a node that is about to be emitted, in a form that keeps a row-sparse operand
 * sparse; NULL if there is none. */
td_value *td_keep_sparse(td_builder *builder, const td_node *node);

/* The logarithm of `x`, in a form that is more accurate than Log's; NULL if there is none. */
td_value *td_stable_logarithm(td_builder *builder, const td_value *x);

/* A FromRows node's value as a row-sparse tensor. The ids of a sum ascend and are unique. */
td_value *td_as_row_sparse(td_builder *builder, const td_node *from_rows);

/* What a shape rule or a kernel's hooks see of a node. Its memory is reused by the next call. */
td_call td_node_call(td_builder *builder, const td_node *node);

/* Runs a node's expansion, and checks that it gave each output that the node has. False if it
 * declined. */
bool td_expand(td_builder *builder, const td_node *node, td_value **outputs);
