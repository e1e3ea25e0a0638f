/* Streams the tokens that a published decoder generates from a prompt of token ids.
 *
 *     cc generate.c $(pkg-config --cflags --libs tensord) -o generate
 *     ./generate 127.0.0.1:7464 decoder 5 17 60 */
#include <tensord.h>

#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_TOKENS = 32, FIRST_TOKEN_ARGUMENT = 3 };

static tensord_client *client;

static tensord_value *call(const char *method, tensord_value arguments) {
    tensord_value *result;
    tensord_status status = tensord_call(client, method, arguments, &result);
    if (status != TENSORD_OK)
        errx(1, "%s: %s: %s", method, tensord_status_name(status), tensord_message(client));
    return result;
}

/* The result is the map {"generation": number}, which is also all that a read or a stop takes. */
static tensord_value *start(const char *decoder, char **words, size_t count) {
    tensord_value *prompt = calloc(count, sizeof *prompt);
    if (!prompt)
        err(1, "no memory for the prompt");
    for (size_t i = 0; i < count; i++) {
        char *end;
        prompt[i] = tensord_integer(strtoll(words[i], &end, 10));
        if (end == words[i] || *end)
            errx(2, "%s is not a token id", words[i]);
    }
    tensord_value *generation =
        call("generate.start", TENSORD_MAP({"graph", tensord_string(decoder)},
                                           {"tokens", tensord_list(prompt, count)},
                                           {"max_tokens", tensord_integer(MAX_TOKENS)}));
    free(prompt);
    return generation;
}

/* Each read waits for a token, and gives all that have come since the last. */
static void print_tokens(const tensord_value *generation) {
    for (bool is_finished = false; !is_finished;) {
        tensord_value *reading = call("generate.read", *generation);
        const tensord_value *tokens = tensord_get(reading, "tokens");
        for (size_t i = 0; i < tensord_length(tokens); i++)
            printf("%" PRId64 " ", tensord_at(tokens, i)->integer);
        const char *ending = tensord_as_string(tensord_get(reading, "finished"));
        is_finished = ending != NULL;
        if (is_finished)
            printf("(%s)\n", ending);
        fflush(stdout);
        tensord_free(reading);
    }
}

int main(int argc, char **argv) {
    if (argc <= FIRST_TOKEN_ARGUMENT)
        errx(2, "usage: generate ADDRESS DECODER TOKEN...");
    tensord_options options = {.address = argv[1], .token = getenv("TENSORD_TOKEN")};
    if (tensord_connect(&options, &client) != TENSORD_OK)
        errx(1, "%s", tensord_message(client));
    tensord_value *generation =
        start(argv[2], argv + FIRST_TOKEN_ARGUMENT, (size_t)(argc - FIRST_TOKEN_ARGUMENT));
    print_tokens(generation);
    tensord_free(generation);
    tensord_close(client);
    return 0;
}
