/* What the builder's own files share. All of it runs within td_build. */
#pragma once

#include "compute/core/schema.h"
#include "compute/graph/builder/driver.h"

/* A value of that type, or unsized, that is nobody's output or input yet. */
td_value *td_new_value(td_builder *builder, const td_tensor *type);

/* As td_emit_again, but an error lists the types of `described` in place of the operands'. */
void td_emit_again_as(td_builder *builder, const td_node *source, td_value *const *operands,
                      td_value *const *described, td_value **outputs);

/* Runs a node's expansion, and checks that it gave each output that the node has. False if it
 * declined. */
bool td_expand(td_builder *builder, const td_node *node, td_value **outputs);

/* The output of a node that must unpack, computed by other ops. */
td_value *td_emit_unpacked(td_builder *builder, const td_node *node);

/* emit.c asks these two for a better form of a node that it is about to append. Like an expansion,
 * they answer by emitting other ops. Both return NULL if they have none. */

/* The node's output, in a form that keeps a row-sparse operand sparse. */
td_value *td_keep_sparse(td_builder *builder, const td_node *node);

/* The logarithm of `x`, in a form that is more accurate than Log's. */
td_value *td_stable_logarithm(td_builder *builder, const td_value *x);
