/* What the files behind proof.h share. Like all that takes a builder, these functions fail
 * by not returning. */
#pragma once

#include "compute/graph/builder/builder.h"

#define TD_NO_AXIS (-1)

/* A value of the loaded graph, as it is in a run of one row and in a run of all the rows. */
typedef struct {
    td_value *alone, *joined; /* both NULL for an absent operand */
    enum {
        TD_SHARED,  /* the same in both, whatever the inputs hold */
        TD_STACKED, /* `joined` is made of each row's `alone` */
        TD_MIXED,   /* neither could be shown */
    } relation;

    /* When stacked, the shapes differ only on `axis`. Along it `joined` has `run` positions of the
     * first row, then `run` of the second, and so on, and then starts again from the first. So a
     * [rows, heads, n] that was reshaped to [rows * heads, n] has a run of `heads`, and a
     * [time, rows, n] that became [time * rows, n] has a run of 1. */
    int axis;
    int64_t run;

    const td_node *cause; /* when mixed: the first node that could not be followed */
} td_twin;

/* A node of the loaded graph, with the twins of its inputs. */
typedef struct {
    td_builder *builder;
    int64_t rows;
    const td_node *node;
    const td_twin *inputs;
} td_twin_node;

/* The one axis on which `joined` is `rows` times as long as `alone`, if both are sized and dense
 * and that is their only difference; else TD_NO_AXIS. */
int td_stacking_axis(const td_twin *twin, int64_t rows);

bool td_twin_shapes_agree(const td_twin *twin);

/* Takes it as stacked in whole blocks: each row's `alone` in one piece along `axis`. */
void td_stack_whole(td_twin *twin, int axis);

/* Whether that input gives the op only the sizes or dtype of its output, and so may be mixed. */
bool td_decides_only_type(const td_node *node, size_t input);

/* Each of these is given a node's output, marked as mixed, and marks it better if it can. */

/* By what the op does with each axis (rules.c). */
void td_relate_by_rule(const td_twin_node *site, size_t position, td_twin *output);

/* By comparing elements, if both values are constants (constants.c). */
void td_relate_by_elements(int64_t rows, td_twin *output);

/* For a Gather or GatherND whose indices are computed from sizes, and lead each row to its own part
 * of the data (constants.c). */
void td_relate_by_indices(const td_twin_node *site, td_twin *output);
