/* Between the two halves of each kernel: the host's, in C, which reads the op and fills in one of
 * these descriptions, and the device's, which takes it by value. Every pointer in one is to device
 * memory. A launcher queues nothing when there is nothing to do. */
#pragma once

#include "compute/ops/optimizers/update_bound.h"
#include "compute/ops/vision/window_geometry.h"
#include "protocol/shape.h"

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Every kernel of the module. Static constructors build the list, and context.c loads them all. */
typedef struct td_entry_point {
    const void *kernel;
    struct td_entry_point *next;
} td_entry_point;
extern td_entry_point *td_entry_points;

/* An operand's elements. */
typedef struct {
    void *data; /* NULL when it is absent */
    td_dtype dtype;
} td_elements;

/* What a kernel found wrong with an operand; see operand_error.h. */
typedef enum {
    TD_OPERANDS_VALID,
    TD_BAD_INDEX, /* `value` is the index, and `limit` the size of the axis */
    TD_BAD_LABEL, /* `value` is the label, and `limit` the number of classes */
    TD_BAD_DIVISOR,
    TD_BAD_QUOTIENT, /* `value` is the dtype */
    TD_BAD_LOSS,     /* `value` has its bits */
    TD_BAD_GRADIENT, /* `value` is its place among them */
    TD_BAD_UPDATE,   /* `value` is the parameter, and `limit` the place among its operands */
    TD_BAD_VARIABLE, /* `value` is its place among them */
} td_operand_error_kind;

typedef struct {
    int kind; /* a td_operand_error_kind, as an int for atomicCAS */
    const struct td_node *node;
    int64_t value, limit;
} td_operand_error;

/* Where a kernel reports, and the node that it names as the culprit. */
typedef struct {
    td_operand_error *record; /* NULL if the kernel is not to check */
    const struct td_node *node;
} td_error_sink;

/* Nested loops, outermost first, and how far each step moves in up to three operands. */
#define TD_GRID_AXES 16
typedef struct {
    int rank;
    int64_t sizes[TD_GRID_AXES], strides[3][TD_GRID_AXES];
} td_grid;

TD_PORTABLE int64_t td_grid_count(const td_grid *grid) {
    int64_t count = 1;
    for (int axis = 0; axis < grid->rank; axis++)
        count *= grid->sizes[axis];
    return count;
}

/* ---- elementwise.cu ---- */

enum { TD_LINK_INPUTS = 12, TD_LINKS = 24 };
/* Where an operand is, if it is not an input: in the link before, or in a numbered register. */
enum { TD_FROM_PREVIOUS = TD_LINK_INPUTS, TD_FROM_REGISTER };

/* One formula of a chain. */
typedef struct {
    double alpha, beta;
    td_formula formula;
    int8_t operands[3];
    int8_t kept_in; /* a register, or -1 if only the next link reads the result */
} td_link;

typedef struct {
    td_dtype domain; /* of the formulas: float32, float64, int64 or uint64 */
    int length, rank;
    td_link links[TD_LINKS];
    td_elements inputs[TD_LINK_INPUTS], output; /* which may be one of the inputs */
    int64_t sizes[TD_MAX_RANK], strides[TD_LINK_INPUTS][TD_MAX_RANK];
    td_error_sink errors;
    int64_t lowest; /* of the output's dtype, for a division that is checked */
} td_chain_work;
cudaError_t td_launch_chain(const td_chain_work *work, cudaStream_t stream);

/* ---- movement.cu ---- */

/* In units of 1, 2, 4, 8 or 16 bytes, to which both sides are aligned. */
typedef struct {
    void *to;
    const void *from; /* NULL for zeros */
    int unit;
    int from_unit; /* if it is the smaller, each such unit is repeated to fill one of `to` */
    td_grid grid;  /* over `to` and `from` */
} td_move_work;
cudaError_t td_launch_move(const td_move_work *work, cudaStream_t stream);

/* to[outer, count, width] = from[outer, indices[count], width], in such units. */
typedef struct {
    void *to;
    const void *from;
    td_elements indices;
    int unit;
    int64_t outer, height, count, width;
    td_error_sink errors;
} td_gather_work;
cudaError_t td_launch_gather(const td_gather_work *work, cudaStream_t stream);

/* Each id is its place in `places`, plus each of its tuple's indices times that axis's stride. */
typedef struct {
    int64_t *ids;
    td_elements indices;
    td_grid places, tuple;
    bool from_end;
    td_error_sink errors;
} td_ids_work;
cudaError_t td_launch_ids(const td_ids_work *work, cudaStream_t stream);

/* ---- generate.cu ---- */

typedef struct {
    td_elements output;
    int64_t count;
    double real_start, real_step;
    uint64_t start, step;
} td_range_work;
cudaError_t td_launch_range(const td_range_work *work, cudaStream_t stream);

typedef struct {
    td_elements output;
    const int64_t *key;
    int64_t count; /* of the numbers to draw; for a derived key, its index */
} td_random_work;
cudaError_t td_launch_key(const td_random_work *work, cudaStream_t stream);
cudaError_t td_launch_draw(const td_random_work *work, cudaStream_t stream);

/* ---- reductions.cu ---- */

typedef enum { TD_FOLD_SUM, TD_FOLD_MAX, TD_FOLD_MIN, TD_FOLD_PRODUCT, TD_FOLD_LAST } td_fold;

/* [outer, length, inner] into [outer, parts, inner]. */
typedef struct {
    td_elements from, to;
    td_fold fold;
    int64_t outer, length, inner, parts, part_length;
    int64_t divisor; /* or negative for none */
} td_reduce_work;
cudaError_t td_launch_reduce(const td_reduce_work *work, cudaStream_t stream);

typedef enum {
    TD_ROW_SOFTMAX,
    TD_ROW_LOG_SOFTMAX,
    TD_ROW_SOFTMAX_GRADIENT,
    TD_ROW_LABEL_LOSS,
    TD_ROW_CROSS_ENTROPY,
    TD_ROW_CROSS_ENTROPY_GRADIENT,
} td_row_formula;

/* The operands are the op's own. */
typedef struct {
    td_row_formula formula;
    td_elements inputs[3], output;
    int64_t rows, length;
} td_softmax_work;
cudaError_t td_launch_softmax(const td_softmax_work *work, cudaStream_t stream);

typedef struct {
    const int64_t *labels;
    int64_t *checked;
    int64_t count, classes, ignored;
    bool ignores;
    td_error_sink errors;
} td_labels_work;
cudaError_t td_launch_labels(const td_labels_work *work, cudaStream_t stream);

/* With `dy`, it gives gradients: `y` is then x's, and `statistics` has room for two per row. */
typedef struct {
    td_elements x, scale, bias, y, dy, scale_sums, bias_sums;
    void *statistics;
    int64_t rows, length, part_rows;
    double epsilon;
    bool centered;
} td_norm_work;
cudaError_t td_launch_norm(const td_norm_work *work, cudaStream_t stream);

/* ---- product.cu ---- */

/* For what cuBLAS cannot do. The grids are over a, b and y. */
typedef struct {
    td_elements a, b, y;
    td_grid outputs, terms;
    int64_t depth, a_step, b_step;
    bool accumulate;
} td_product_work;
cudaError_t td_launch_product(const td_product_work *work, cudaStream_t stream);

/* Lists each operand's address for every member of a batch, one list after another. */
typedef struct {
    char **addresses;
    char *bases[3];
    td_grid batch; /* in bytes */
} td_addresses_work;
cudaError_t td_launch_addresses(const td_addresses_work *work, cudaStream_t stream);

/* ---- window.cu ---- */

typedef enum {
    TD_TO_PATCHES,   /* x -> [output pixels, groups, taps, channels] */
    TD_FROM_PATCHES, /* its transpose */
    TD_DEPTHWISE,    /* x and the filter `other`, as [taps, channels] -> y */
    TD_DEPTHWISE_TRANSPOSED,
    TD_POOL_MAX,
    TD_POOL_MEAN,
    TD_POOL_MAX_GRADIENT, /* dy and x, as `other` -> dx */
    TD_POOL_MEAN_GRADIENT,
} td_window_formula;

typedef struct {
    td_window_formula formula;
    td_window window;
    td_divisor divisor;
    td_elements from, other, to;
    int64_t batch, groups, channels; /* in each group; only patches have more than one */
} td_window_work;
cudaError_t td_launch_window(const td_window_work *work, cudaStream_t stream);

/* ---- sparse.cu ---- */

typedef struct {
    uint64_t id;
    int64_t row;
} td_placed_row;

/* A stable sort of `ids`, or without those of 1 for each of `sorted` that repeats the id before it
 * and 0 for the rest. `room` is for twice `count`, and the result is its first half. */
typedef struct {
    const int64_t *ids;
    const td_placed_row *sorted;
    td_placed_row *room;
    int64_t count;
} td_sort_work;
cudaError_t td_launch_sort(const td_sort_work *work, cudaStream_t stream);

/* Rows of `values`, with their ids in order. Those outside [0, height) are skipped.
 *
 * So that no thread has to fold all the rows of a frequent id, each aligned batch of rows that
 * share one is folded beforehand, into its row of `batches`. */
typedef struct {
    const td_placed_row *sorted;
    td_elements values;
    int64_t count, width, height;
    td_fold fold;
    int batch_bits;
    void *batches; /* TD_BATCH_BYTES for every four columns; NULL if there are none */
} td_sorted_rows;
enum { TD_BATCH_BYTES = 4 * sizeof(double) };
cudaError_t td_launch_batches(const td_sorted_rows *rows, cudaStream_t stream);

/* Folds rows into a table. */
typedef struct {
    td_sorted_rows rows;
    td_elements table;
} td_scatter_work;
cudaError_t td_launch_scatter(const td_scatter_work *work, cudaStream_t stream);

typedef struct {
    td_sorted_rows rows;
    const td_placed_row *firsts; /* what sorting `rows.sorted` gave */
    int64_t *ids;
    td_elements merged;
} td_merge_work;
cudaError_t td_launch_merge(const td_merge_work *work, cudaStream_t stream);

/* ---- optimizer.cu ---- */

enum { TD_TENSORS_PER_LAUNCH = 32, TD_NORM_TILE = 4096, TD_UPDATE_TILE = 4 };

/* Several gradients, cut into tiles that one launch covers. */
typedef struct {
    int count;
    td_elements gradients[TD_TENSORS_PER_LAUNCH];
    int64_t sizes[TD_TENSORS_PER_LAUNCH];
    int64_t first_tiles[TD_TENSORS_PER_LAUNCH + 1];
} td_gradient_list;

typedef struct {
    double squares;
    int64_t gradient;
} td_tile_sum;

typedef struct {
    td_gradient_list list;
    int64_t first_gradient;
    td_tile_sum *sums;
} td_squares_work;
cudaError_t td_launch_squares(const td_squares_work *work, cudaStream_t stream);

typedef struct {
    const td_tile_sum *sums;
    int64_t count;
    const double *loss;
    double *norm;
    td_error_sink errors;
} td_total_work;
cudaError_t td_launch_total(const td_total_work *work, cudaStream_t stream);

/* Works the rule out from factors that are on the device. It has no states if no step is due, or if
 * it is for a trial that td_update_stays_finite makes needless. */
typedef struct {
    td_update_settings settings;
    const double *learning_rate, *scale, *norm;
    const int64_t *step;
    bool is_trial;
    int64_t repeats; /* see td_most_repeats */
    td_update_rule *rule;
} td_rule_work;
cudaError_t td_launch_rule(const td_rule_work *work, cudaStream_t stream);

typedef struct {
    td_elements states[TD_MAX_STATES];
    td_elements half; /* of which the weights among those are the master copy, or absent */
} td_parameter_elements;

/* Either all the weights are float64, or none is. With `errors` it is a trial, and writes nothing.
 */
typedef struct {
    const td_update_rule *rule;
    td_gradient_list list;
    td_parameter_elements parameters[TD_TENSORS_PER_LAUNCH];
    int64_t first_parameter;
    td_error_sink errors;
} td_update_work;
cudaError_t td_launch_update(const td_update_work *work, cudaStream_t stream);

typedef struct {
    const td_update_rule *rule;
    td_sorted_rows rows;
    td_parameter_elements table;
} td_update_rows_work;
cudaError_t td_launch_update_rows(const td_update_rows_work *work, cudaStream_t stream);

/* A trial takes each row by itself, so it needs no sort. */
typedef struct {
    const td_update_rule *rule;
    const int64_t *ids;
    td_elements rows;
    int64_t count, width, height;
    td_parameter_elements table;
    td_error_sink errors;
} td_try_rows_work;
cudaError_t td_launch_try_rows(const td_try_rows_work *work, cudaStream_t stream);

/* The list is of variables' new values. An old one is absent unless it has the same type. */
typedef struct {
    td_gradient_list list;
    td_elements old[TD_TENSORS_PER_LAUNCH];
    int64_t first_variable;
    td_error_sink errors;
} td_finite_work;
cudaError_t td_launch_finite(const td_finite_work *work, cudaStream_t stream);

#ifdef __cplusplus
}
#endif
