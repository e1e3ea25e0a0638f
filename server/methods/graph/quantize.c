/* graph.quantize. */
#include "compute/quantize/quantize.h"
#include "server/methods/support/globs.h"
#include "server/methods/support/session_models.h"
#include "server/models/name_rules.h"
#include "server/rpc/method.h"

#include <inttypes.h>
#include <string.h>

enum { DEFAULT_BLOCK = 32, LEAST_BLOCK = 16, MOST_BLOCK = 256 };

static td_status decode_block(td_request *request, td_quantize_options *options) {
    if (options->weights != TD_INT4 && td_object_get(request->arguments, "block"))
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT, "block is only for int4 weights");
    int64_t block = td_get_integer(request->arguments, "block", DEFAULT_BLOCK);
    if (block < LEAST_BLOCK || block > MOST_BLOCK || (block & (block - 1)) != 0)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "block is %" PRId64 ", and must be a power of two from %d to %d", block,
                       LEAST_BLOCK, MOST_BLOCK);
    options->block = block;
    return TD_OK;
}

static td_status decode_options(td_request *request, td_quantize_options *options) {
    const char *weights = td_get_string(request->arguments, "weights", NULL);
    options->weights = td_dtype_from_name(weights, strlen(weights));
    if (!td_dtype_in(options->weights, TD_ONLY(TD_INT8) | TD_ONLY(TD_INT4) | TD_HALVES))
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "weights is \"%.200s\", and must be int8, int4, float16 or bfloat16",
                       weights);
    TD_TRY(decode_block(request, options));
    return td_request_globs(request, "skip", &options->skip);
}

static td_status quantize_and_build(td_request *request, td_draft *draft,
                                    const td_quantize_options *options, bool optimize,
                                    td_named_model **named) {
    td_quantized result;
    TD_TRY(td_quantize_draft(draft, options, &result));
    td_writer *reply = &request->reply;
    td_write_unsigned(td_key(reply, "bytes"), result.bytes);
    td_write_unsigned(td_key(reply, "source_bytes"), result.source_bytes);
    td_write_strings(td_key(reply, "quantized"), result.replaced, result.replaced_count);
    /* The description comes from a model that was loaded before. */
    td_model_options model_options = {.optimize = optimize,
                                      .trusted = true,
                                      .variables = draft->variables,
                                      .variable_count = draft->variable_count};
    return td_named_model_build(&request->job, td_get_string(request->arguments, "name", NULL),
                                result.desc, &model_options, named);
}

static td_status graph_quantize(td_request *request) {
    td_quantize_options options;
    td_named_model *source = NULL, *named = NULL;
    TD_TRY(td_check_new_name(td_get_string(request->arguments, "name", NULL), request->error));
    TD_TRY(decode_options(request, &options));
    TD_TRY(td_request_model(request, &source));
    td_graph_desc desc;
    td_model_options given;
    TD_TRY(td_named_model_describe(source, request->arena, &desc, &given, request->error));

    td_draft draft;
    td_status status =
        td_draft_open(&request->job, &desc, given.variables, given.variable_count, &draft);
    if (status == TD_OK)
        status = quantize_and_build(request, &draft, &options, given.optimize, &named);
    td_draft_clear(&draft);
    if (status == TD_OK)
        status = td_request_install_model(request, named);
    td_named_model_release(named);
    return status;
}

static const td_method methods[] = {
    {"graph.quantize", graph_quantize, TD_ON_POOL,
     .arguments = {{"graph", TD_FIELD_STRING, .required = true},
                   {"name", TD_FIELD_STRING, .required = true},
                   {"weights", TD_FIELD_STRING, .required = true},
                   {"block", TD_FIELD_INTEGER},
                   {"skip", TD_FIELD_STRINGS}}},
};
TD_REGISTER_METHODS(methods);
