/* The labels that the proof (proof.c) puts on values, and the methods that find them. All of it
 * lies in the builder's arena, and a function that uses the builder fails by not returning. */
#pragma once

#include "compute/graph/builder/builder.h"

#define TD_NO_AXIS (-1)

/* A value of the loaded graph, as it is in a run of one row and in a run of all the rows. */
typedef struct {
    td_value *alone, *batched; /* both NULL for an absent operand */
    enum {
        TD_SHARED,  /* the same in both, whatever the inputs hold */
        TD_STACKED, /* `batched` is made of each row's `alone` */
        TD_MIXED,   /* neither could be shown */
    } relation;

    /* When stacked, the shapes differ only on `axis`. Along it `batched` has `block` positions of
     * the first row, then `block` of the second, and so on, and then starts again from the first.
     * So a [rows, heads, n] that was reshaped to [rows * heads, n] has a block of `heads`, and a
     * [time, rows, n] that became [time * rows, n] has a block of 1. */
    int axis;
    int64_t block;

    const td_node *cause; /* when mixed: the first node that could not be followed */
} td_pair;

/* A node of the loaded graph, with the pairs of its inputs. */
typedef struct {
    td_builder *builder;
    int64_t rows;
    const td_node *node;
    const td_pair *inputs;
} td_paired_node;

/* The one axis on which `batched` is `rows` times as long as `alone`, if both are sized and dense
 * and that is their only difference; else TD_NO_AXIS. */
int td_stacking_axis(const td_pair *pair, int64_t rows);

bool td_pair_shapes_agree(const td_pair *pair);

/* Labels it as stacked, with each row's `alone` in one block along `axis`. */
void td_stack_whole(td_pair *pair, int axis);

/* Whether that input gives the op only the sizes or dtype of its output, and so may be mixed. */
bool td_decides_only_type(const td_node *node, size_t input);

/* Each of these is given a node's output that is labelled mixed, and relabels it if it can. */

/* By what the op does with each axis (rules.c). */
void td_relate_by_rule(const td_paired_node *paired, size_t position, td_pair *output);

/* By comparing elements, if both values are constants (constants.c). */
void td_relate_by_elements(int64_t rows, td_pair *output);

/* For a Gather or GatherND whose indices are computed from sizes, and lead each row to its own part
 * of the data (constants.c). */
void td_relate_by_indices(const td_paired_node *paired, td_pair *output);
