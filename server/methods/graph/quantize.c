/* graph.quantize. */
#include "compute/quantize/quantize.h"
#include "server/methods/support/derived_model.h"
#include "server/methods/support/globs.h"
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

static td_status quantize(td_request *request, td_draft *draft, const void *options,
                          const td_graph_desc **desc) {
    td_quantized result;
    TD_TRY(td_quantize_draft(draft, options, &result));
    td_writer *reply = &request->reply;
    td_write_unsigned(td_key(reply, "bytes"), result.bytes);
    td_write_unsigned(td_key(reply, "source_bytes"), result.source_bytes);
    td_write_strings(td_key(reply, "quantized"), result.replaced, result.replaced_count);
    *desc = result.desc;
    return TD_OK;
}

static td_status graph_quantize(td_request *request) {
    td_quantize_options options;
    TD_TRY(decode_options(request, &options));
    return td_request_derive_model(request, quantize, &options);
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
