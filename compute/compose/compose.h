/* Composition: a graph whose functions may be other models is flattened into one ordinary graph.
 *
 * The variables of each such function become the graph's own, as FUNCTION.NAME, with their marks.
 * They share the model's tensors. Each Call is replaced by a copy of the nodes that it calls. So
 * nothing after this knows of composition, and the result does not depend on the models:
 *
 *     y = Call[encoder](x)                encoder.h = MatMul(x, encoder.w)
 *     z = Add(y, b)              ==>      encoder.y = Relu(encoder.h)
 *                                         y         = Identity(encoder.y)
 *                                         z         = Add(y, b)
 *
 * compose.c loads the graphs and gathers the result, flatten.c copies nodes, and model_call.c has
 * what a call of a model needs besides. A composition belongs to one job. */
#pragma once

#include "compute/exec/models/model.h"

/* A function of the outermost graph that is a model. The description has an empty graph for it. */
typedef struct {
    size_t function; /* its index in the description's `functions` */
    const char *model;
    bool trainable;
    td_graph_desc desc; /* the model's, which has no variables of its own */
    const td_binding *variables;
    size_t variable_count;
} td_model_function;

typedef struct td_composition td_composition;

/* Checks a client's description, and flattens it. `*flat` and the variables in `*options` are then
 * what td_model_create needs. They borrow from the arguments and from `*composition`, which is to
 * be destroyed whatever the status. */
TD_MUST_USE td_status td_compose(td_job *job, const td_graph_desc *desc,
                                 const td_model_function *models, size_t model_count,
                                 td_composition **composition, td_graph_desc *flat,
                                 td_model_options *options);
void td_composition_destroy(td_composition *composition);
