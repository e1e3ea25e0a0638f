/* graph.adapt. */
#include "compute/adapt/adapt.h"
#include "server/methods/support/derived_model.h"
#include "server/methods/support/globs.h"
#include "server/rpc/method.h"

#include <float.h>
#include <inttypes.h>

enum { LARGEST_RANK = 4096 };

static td_status decode_options(td_request *request, td_adapt_options *options) {
    const td_object *arguments = request->arguments;
    options->rank = td_get_integer(arguments, "rank", 0);
    if (options->rank < 1 || options->rank > LARGEST_RANK)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "rank is %" PRId64 ", and must be from 1 to %d", options->rank,
                       LARGEST_RANK);
    options->alpha = td_get_number(arguments, "alpha", (double)options->rank);
    if (!(options->alpha > 0 && options->alpha <= FLT_MAX))
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "alpha is %g, and must be positive and finite", options->alpha);
    TD_TRY(td_request_globs(request, "targets", &options->targets));
    if (options->targets.items && options->targets.count == 0)
        return TD_FAIL(request->error, TD_NOT_FOUND,
                       "targets is empty, and so matches nothing; leave it out for all layers");
    td_tensor *random = NULL;
    TD_TRY(td_request_random(request, &random));
    options->seed =
        td_get_integer(arguments, "seed", td_tensor_int(random, 0) ^ td_tensor_int(random, 1));
    td_tensor_release(random);
    return TD_OK;
}

static td_status adapt(td_request *request, td_draft *draft, const void *options,
                       const td_graph_desc **desc) {
    td_strings added;
    TD_TRY(td_adapt_draft(draft, options, desc, &added));
    td_write_strings(td_key(&request->reply, "params"), added.items, added.count);
    return TD_OK;
}

static td_status graph_adapt(td_request *request) {
    td_adapt_options options;
    TD_TRY(decode_options(request, &options));
    return td_request_derive_model(request, adapt, &options);
}

static const td_method methods[] = {
    {"graph.adapt", graph_adapt, TD_ON_POOL,
     .arguments = {{"graph", TD_FIELD_STRING, .required = true},
                   {"name", TD_FIELD_STRING, .required = true},
                   {"rank", TD_FIELD_INTEGER, .required = true},
                   {"alpha", TD_FIELD_NUMBER},
                   {"targets", TD_FIELD_STRINGS},
                   {"seed", TD_FIELD_INTEGER}}},
};
TD_REGISTER_METHODS(methods);
