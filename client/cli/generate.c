/* tensorctl generate: token ids in, and the new ones out as they come, one to a line. */
#include "client/cli/generate.h"

#include "client/cli/files.h"
#include "client/cli/model.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SEPARATORS " \t\r\n,[]"

td_status td_stream_generation(tensord_client *client, tensord_value arguments,
                               td_token_receiver *receive, void *context, td_error *error) {
    tensord_value *generation = NULL; /* a map, which is also the arguments of a read or a stop */
    tensord_status status = tensord_call(client, "generate.start", arguments, &generation);
    bool is_finished = false, is_wanted = true;
    while (!status && !is_finished && is_wanted) {
        tensord_value *reading = NULL;
        status = tensord_call(client, "generate.read", *generation, &reading);
        is_finished = tensord_get(reading, "finished") != NULL;
        is_wanted = !status && receive(reading, context) && !td_interrupted();
        tensord_free(reading);
    }
    if (!status && !is_finished)
        status = tensord_call(client, "generate.stop", *generation, NULL);
    tensord_free(generation);
    return td_client_status(client, status, error);
}

/* Takes 1,2,3 or 1 2 3, in brackets or not, or else @FILE, or - for standard input. */
static td_status parse_ids(td_cli *cli, const char *what, const char *text, tensord_value *list) {
    *list = tensord_nil();
    if (!text)
        return TD_OK;
    if (text[0] == '@' || strcmp(text, "-") == 0)
        TD_TRY(td_read_text(cli, text[0] == '@' ? text + 1 : text, &text));
    tensord_value *ids = td_cli_alloc(cli, (strlen(text) / 2) + 1, sizeof *ids);
    if (!ids)
        return TD_RESOURCE_EXHAUSTED;
    size_t count = 0;
    for (text += strspn(text, SEPARATORS); *text; text += strspn(text, SEPARATORS)) {
        size_t length = strcspn(text, SEPARATORS);
        errno = 0;
        ids[count++] = tensord_integer(strtoll(text, NULL, 10));
        if (errno || strspn(text, "0123456789") != length)
            return TD_FAIL(&cli->error, TD_INVALID_ARGUMENT,
                           "%s takes token ids, as in 1,2,3, and '%.*s' is not one", what,
                           (int)TD_MIN(length, 40), text);
        text += length;
    }
    *list = tensord_list(ids, count);
    return TD_OK;
}

static bool print_tokens(const tensord_value *reading, void *context) {
    (void)context;
    const tensord_value *tokens = tensord_get(reading, "tokens");
    const tensord_value *logprobs = tensord_get(reading, "logprobs");
    for (size_t i = 0; i < tensord_length(tokens); i++) {
        printf("%" PRId64, tensord_at(tokens, i)->integer);
        if (logprobs)
            printf("\t%.9g", tensord_as_number(tensord_at(logprobs, i)));
        putchar('\n');
    }
    return fflush(stdout) == 0; /* main reports a failure to write */
}

td_status td_command_generate(td_cli *cli) {
    const td_options *options = &cli->options;
    tensord_value tokens, stop, suppress, suppress_first, feeds;
    td_cli_model model;
    td_cli_inputs inputs;
    TD_TRY(parse_ids(cli, "the prompt", options->operands.items[1], &tokens));
    TD_TRY(parse_ids(cli, "--stop", options->stop, &stop));
    TD_TRY(parse_ids(cli, "--suppress", options->suppress, &suppress));
    TD_TRY(parse_ids(cli, "--suppress-first", options->suppress_first, &suppress_first));
    TD_TRY(td_cli_model_open(cli, &model));
    TD_TRY(td_cli_inputs_read(cli, &model, &inputs));
    td_cli_keep_given(&inputs);
    TD_TRY(td_cli_feeds(cli, inputs, &feeds));

    const tensord_value nil = tensord_nil();
    tensord_value arguments = TENSORD_MAP(
        {"graph", tensord_string(model.name)}, {"tokens", tokens}, {"feeds", feeds},
        {"max_tokens", tensord_integer(options->max_tokens ?: TD_DEFAULT_MAX_TOKENS)},
        {"stop", stop}, {"suppress", suppress}, {"suppress_first", suppress_first},
        {"temperature", tensord_real(options->temperature)},
        {"top_k", tensord_integer(options->top_k)},
        {"top_p", options->top_p > 0 ? tensord_real(options->top_p) : nil},
        {"repetition_penalty",
         options->repetition_penalty > 0 ? tensord_real(options->repetition_penalty) : nil},
        {"seed", options->sampling_seed >= 0 ? tensord_integer(options->sampling_seed) : nil},
        {"logprobs", tensord_boolean(options->logprobs)},
        {"deadline_ms", options->deadline_ms > 0 ? tensord_real(options->deadline_ms) : nil});
    td_catch_interrupts();
    TD_TRY(td_stream_generation(cli->client, arguments, print_tokens, NULL, &cli->error));
    return td_interrupted() ? TD_FAIL(&cli->error, TD_CANCELLED, "interrupted") : TD_OK;
}
