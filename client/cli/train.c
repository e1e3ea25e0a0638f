/* tensorctl train: epochs over the shuffled rows of .npy files, with checkpoints to resume from.
 *
 * The server holds the trainer, and the data stays here. Each step gathers a batch of rows and
 * sends it with graph.run. An epoch's shuffle depends only on the seed and the epoch's number, so a
 * place in the data is just an epoch and a row. Each step also gives the trainer the place that
 * follows it, which a checkpoint saves with the weights. A resumed run therefore sees the same
 * batches as one that was never stopped. */
#include "client/c/codec.h"
#include "client/cli/files.h"
#include "client/cli/json.h"
#include "client/cli/model.h"
#include "client/cli/print.h"
#include "client/cli/private_server.h"
#include "protocol/safetensors/safetensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEFAULT_LR 1e-3
#define SCHEDULE_KEY "tensorctl.schedule"
#define SEED_KEY "tensorctl.seed"
enum { BAR_WIDTH = 24 };

/* The next row to train on is number `row` in the shuffle of `epoch`. */
typedef struct {
    int64_t epoch, row;
} place;

typedef struct {
    td_cli *cli;
    td_cli_model trainer;
    const char *checkpoint;
    const char *seed; /* as text */

    td_cli_inputs data, batch;
    tensord_value feeds; /* of the batch */
    int64_t rows, batch_size, steps_per_epoch, total_steps;
    int64_t *permutation; /* of the rows in `shuffled_epoch` */
    int64_t shuffled_epoch;

    place place;
    int64_t step;
    double started, last_drawn, loss_sum;
    int64_t loss_count;
} training;

static bool is_kind_of_loss(const char *text) {
    static const char *const kinds[] = {"cross_entropy", "next_token", "bce", "mse", "l1"};
    for (size_t i = 0; i < TD_COUNT_OF(kinds); i++)
        if (strcmp(text, kinds[i]) == 0)
            return true;
    return false;
}

static td_status choose_loss(td_cli *cli, const td_cli_model *model, tensord_value *loss) {
    const char *text = cli->options.loss ?: "cross_entropy";
    if (strchr(text, '{'))
        return td_json_parse(cli, text, "--loss", loss);
    const tensord_value *outputs = tensord_get(model->description, "outputs");
    *loss = tensord_string(text);
    for (size_t i = 0; i < tensord_length(outputs); i++)
        if (strcmp(td_text_at(tensord_at(outputs, i), "name"), text) == 0)
            return TD_OK;
    if (!is_kind_of_loss(text)) {
        td_error_set(&cli->error,
                     "--loss '%s' is not cross_entropy, next_token, bce, mse, l1, JSON, or one of "
                     "the outputs:",
                     text);
        for (size_t i = 0; i < tensord_length(outputs); i++)
            td_error_append(&cli->error, " %s", td_text_at(tensord_at(outputs, i), "name"));
        return TD_INVALID_ARGUMENT;
    }
    tensord_entry *kind = td_cli_alloc(cli, 1, sizeof *kind);
    if (!kind)
        return TD_RESOURCE_EXHAUSTED;
    *kind = (tensord_entry){"kind", tensord_string(text)};
    *loss = tensord_map(kind, 1);
    return TD_OK;
}

static td_status choose_optimizer(td_cli *cli, tensord_value *optimizer) {
    const char *text = cli->options.optimizer ?: "adam";
    tensord_value given = TENSORD_MAP({"kind", tensord_string(text)});
    if (strchr(text, '{'))
        TD_TRY(td_json_parse(cli, text, "--optimizer", &given));
    if (given.type != TENSORD_TYPE_MAP || (tensord_get(&given, "lr") && cli->options.lr > 0))
        return TD_FAIL(
            &cli->error, TD_INVALID_ARGUMENT,
            "--optimizer must be a kind or a map, and leave lr to --lr if that is given");
    tensord_entry *entries = td_cli_alloc(cli, given.count + 1, sizeof *entries);
    if (!entries)
        return TD_RESOURCE_EXHAUSTED;
    memcpy(entries, given.entries, given.count * sizeof *entries);
    size_t count = given.count;
    if (!tensord_get(&given, "lr"))
        entries[count++] =
            (tensord_entry){"lr", tensord_real(cli->options.lr > 0 ? cli->options.lr : DEFAULT_LR)};
    *optimizer = tensord_map(entries, count);
    return TD_OK;
}

static td_status create_trainer(training *run) {
    td_cli *cli = run->cli;
    const td_options *options = &cli->options;
    td_cli_model model;
    tensord_value loss, optimizer, params;
    const char *name;
    TD_TRY(choose_optimizer(cli, &optimizer));
    TD_TRY(td_cli_model_open(cli, &model));
    TD_TRY(choose_loss(cli, &model, &loss));
    TD_TRY(td_cli_strings(cli, options->params, &params));
    TD_TRY(td_cli_fresh_name(cli, &name));
    tensord_value clip_norm =
        options->clip_norm > 0 ? tensord_real(options->clip_norm) : tensord_nil();
    TD_TRY(td_cli_call(
        cli, "train.create",
        TENSORD_MAP({"name", tensord_string(name)}, {"graph", tensord_string(model.name)},
                    {"loss", loss}, {"optimizer", optimizer}, {"params", params},
                    {"clip_norm", clip_norm}, {"seed", tensord_integer(options->seed)}),
        NULL));
    return td_cli_model_find(cli, name, &run->trainer);
}

static size_t row_bytes(const tensord_tensor *tensor) {
    return tensord_element_count(tensor) / (size_t)tensor->shape[0] *
           tensord_dtype_size(tensor->dtype);
}

static td_status count_rows(training *run) {
    td_cli *cli = run->cli;
    if (run->data.count == 0)
        return TD_FAIL(&cli->error, TD_INVALID_ARGUMENT, "the model has no inputs to train on");
    const td_cli_input *first = run->data.items;
    for (const td_cli_input *input = first; input < first + run->data.count; input++) {
        if (input->tensor.rank == 0 || input->tensor.shape[0] == 0)
            return TD_FAIL(&cli->error, TD_INVALID_ARGUMENT, "the input %s has no rows",
                           input->name);
        if (td_dtype_in((td_dtype)input->tensor.dtype, TD_NIBBLES))
            return TD_FAIL(&cli->error, TD_INVALID_TYPE,
                           "the input %s is %s, which cannot be cut into batches", input->name,
                           tensord_dtype_name(input->tensor.dtype));
        if (input->tensor.shape[0] != first->tensor.shape[0])
            return TD_FAIL(&cli->error, TD_INVALID_ARGUMENT,
                           "%s has %" PRId64 " rows, but %s has %" PRId64, first->name,
                           first->tensor.shape[0], input->name, input->tensor.shape[0]);
    }
    run->rows = first->tensor.shape[0];
    run->batch_size = TD_MIN(cli->options.batch_size, run->rows);
    run->steps_per_epoch = (run->rows + run->batch_size - 1) / run->batch_size;
    if (cli->options.epochs > INT64_MAX / BAR_WIDTH / run->steps_per_epoch)
        return TD_FAIL(&cli->error, TD_INVALID_ARGUMENT, "--epochs is too large");
    run->total_steps = cli->options.epochs * run->steps_per_epoch;
    return TD_OK;
}

/* The server makes up a decoder's other inputs from its tokens, and names any that it cannot. */
static void drop_inputs_that_tokens_imply(td_cli_inputs *inputs) {
    bool has_tokens = false;
    for (const td_cli_input *input = inputs->items; input < inputs->items + inputs->count; input++)
        has_tokens |= input->tensor.data && strstr(input->name, "input_ids");
    size_t kept = 0;
    for (size_t i = 0; i < inputs->count; i++)
        if (inputs->items[i].tensor.data || !has_tokens)
            inputs->items[kept++] = inputs->items[i];
    inputs->count = kept;
}

static td_status read_data(training *run) {
    td_cli *cli = run->cli;
    TD_TRY(td_cli_inputs_read(cli, &run->trainer, &run->data));
    drop_inputs_that_tokens_imply(&run->data);
    TD_TRY(td_cli_feeds(cli, run->data, &run->feeds));
    TD_TRY(count_rows(run));
    run->seed = td_arena_printf(&cli->arena, &cli->error, "%" PRId64, cli->options.seed);
    run->permutation = td_cli_alloc(cli, (size_t)run->rows, sizeof *run->permutation);
    run->batch.count = run->data.count;
    run->batch.items = td_arena_copy(&cli->arena, run->data.items, run->data.count,
                                     sizeof *run->data.items, &cli->error);
    if (!run->seed || !run->permutation || !run->batch.items)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < run->batch.count; i++) {
        tensord_tensor *tensor = &run->batch.items[i].tensor;
        tensor->data = td_cli_alloc(cli, (size_t)run->batch_size, row_bytes(tensor));
        if (!tensor->data)
            return TD_RESOURCE_EXHAUSTED;
    }
    return td_cli_feeds(cli, run->batch, &run->feeds);
}

/* By default the model's name, less its folder and extension. */
static td_status name_checkpoint(training *run) {
    td_cli *cli = run->cli;
    const char *file = basename(cli->options.operands.items[0]), *dot = strrchr(file, '.');
    run->checkpoint =
        cli->options.checkpoint
            ?: td_arena_string(&cli->arena, file, dot ? (size_t)(dot - file) : strlen(file),
                               &cli->error);
    return run->checkpoint ? td_file_name_check(run->checkpoint, &cli->error)
                           : TD_RESOURCE_EXHAUSTED;
}

/* Refuses a checkpoint that does not match the trainer. The server could, but its message would not
 * name tensorctl's options. */
static td_status check_complete(const training *run, const tensord_value *loaded) {
    const char *missing = tensord_as_string(tensord_at(tensord_get(loaded, "missing"), 0));
    const char *name =
        missing ?: tensord_as_string(tensord_at(tensord_get(loaded, "unexpected"), 0));
    if (!name)
        return TD_OK;
    return TD_FAIL(&run->cli->error, TD_FAILED_PRECONDITION,
                   "the checkpoint '%s' was trained with another %s (it %s '%s'): resume with the "
                   "same, or name another with --checkpoint",
                   run->checkpoint, strchr(name, '@') ? "--optimizer or --param" : "model",
                   missing ? "lacks" : "has", name);
}

/* For a checkpoint that holds no place. Its count of steps gives the place, provided that the rows,
 * the batch size and the seed are the same as when it was saved. */
static td_status place_from_steps(training *run, const tensord_value *metadata) {
    td_cli *cli = run->cli;
    const char *saved = td_text_at(metadata, SCHEDULE_KEY);
    const char *schedule = td_arena_printf(
        &cli->arena, &cli->error, "%" PRId64 " rows, --batch-size %" PRId64 " and --seed %s",
        run->rows, run->batch_size, run->seed);
    if (!schedule)
        return TD_RESOURCE_EXHAUSTED;
    if (*saved && strcmp(saved, schedule) != 0)
        return TD_FAIL(&cli->error, TD_FAILED_PRECONDITION,
                       "the checkpoint was trained with %s, and this run has %s", saved, schedule);
    run->place = (place){run->step / run->steps_per_epoch,
                         run->step % run->steps_per_epoch * run->batch_size};
    return TD_OK;
}

static td_status find_place(training *run, const tensord_value *metadata) {
    td_cli *cli = run->cli;
    const tensord_value *result;
    TD_TRY(td_cli_call(cli, "var.get",
                       TENSORD_MAP({"name", tensord_string("@place")},
                                   {"scope", tensord_string(run->trainer.name)}),
                       &result));
    struct {
        place place;
        int64_t rows;
    } stored;
    const tensord_tensor *tensor = tensord_as_tensor(tensord_get(result, "value"));
    if (!tensor || tensor->dtype != TENSORD_INT64 || tensord_element_count(tensor) != 3)
        return TD_FAIL(&cli->error, TD_DATA_LOSS, "the trainer's @place is not three int64");
    memcpy(&stored, tensor->data, sizeof stored);
    if (stored.rows == 0)
        return place_from_steps(run, metadata);

    const char *seed = td_text_at(metadata, SEED_KEY);
    if (stored.rows != run->rows || (*seed && strcmp(seed, run->seed) != 0))
        return TD_FAIL(&cli->error, TD_FAILED_PRECONDITION,
                       "the checkpoint was trained with %" PRId64
                       " rows and --seed %s, and this run has %" PRId64 " rows and --seed %s",
                       stored.rows, *seed ? seed : run->seed, run->rows, run->seed);
    if (stored.place.epoch < 0 || stored.place.row < 0 || stored.place.row >= run->rows)
        return TD_FAIL(&cli->error, TD_DATA_LOSS, "the checkpoint's place lies outside the data");
    run->place = stored.place;
    return TD_OK;
}

static bool is_listed(const tensord_value *checkpoints, const char *name) {
    for (size_t i = 0; i < tensord_length(checkpoints); i++) {
        const tensord_value *listed = tensord_at(checkpoints, i);
        if (strcmp(tensord_as_string(listed) ?: td_text_at(listed, "name"), name) == 0)
            return true;
    }
    return false;
}

static td_status resume(training *run) {
    td_cli *cli = run->cli;
    const tensord_value *result;
    TD_TRY(td_cli_call(cli, "checkpoint.list", tensord_nil(), &result));
    if (!is_listed(tensord_get(result, "checkpoints"), run->checkpoint) || cli->options.overwrite)
        return TD_OK;
    if (!cli->options.resume)
        return TD_FAIL(&cli->error, TD_ALREADY_EXISTS,
                       "there is a checkpoint '%s': add --resume or --overwrite, or name another "
                       "with --checkpoint",
                       run->checkpoint);

    TD_TRY(td_cli_call(cli, "checkpoint.load",
                       TENSORD_MAP({"name", tensord_string(run->checkpoint)},
                                   {"scope", tensord_string(run->trainer.name)},
                                   {"strict", tensord_boolean(false)}),
                       &result));
    TD_TRY(check_complete(run, result));
    const tensord_value *step = tensord_get(result, "step");
    run->step = step && step->type == TENSORD_TYPE_INTEGER ? TD_MAX(step->integer, 0) : 0;
    TD_TRY(find_place(run, tensord_get(result, "metadata")));
    fprintf(stderr, "Resuming after step %" PRId64 "\n", run->step);
    return TD_OK;
}

static td_status save(const training *run) {
    tensord_value metadata = TENSORD_MAP({SEED_KEY, tensord_string(run->seed)});
    const tensord_value *result = NULL;
    TD_TRY(td_cli_call(run->cli, "checkpoint.save",
                       TENSORD_MAP({"name", tensord_string(run->checkpoint)},
                                   {"scope", tensord_string(run->trainer.name)},
                                   {"metadata", metadata}),
                       &result));
    if (tensord_get(result, "durable")) /* The reply has this key only when it is false. */
        (void)fputs("tensorctl: the checkpoint is saved, but may not outlast a power cut\n",
                    stderr);
    return TD_OK;
}

/* SplitMix64. */
static uint64_t next_random(uint64_t *state) {
    *state += 0x9E3779B97F4A7C15U;
    uint64_t bits = *state;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
    return bits ^ (bits >> 31);
}

/* The inside-out form of Fisher-Yates, which does not depend on what the array held before. */
static void shuffle(training *run, int64_t epoch) {
    uint64_t state = (uint64_t)run->cli->options.seed;
    state = next_random(&state) ^ (uint64_t)epoch;
    for (int64_t row = 0; row < run->rows; row++) {
        int64_t other = (int64_t)(next_random(&state) % (uint64_t)(row + 1));
        run->permutation[row] = run->permutation[other];
        run->permutation[other] = row;
    }
    run->shuffled_epoch = epoch;
}

/* Fills the batch, and gives the place after it. */
static place gather_batch(training *run) {
    if (run->shuffled_epoch != run->place.epoch)
        shuffle(run, run->place.epoch);
    int64_t first = run->place.row;
    int64_t count = TD_MIN(run->batch_size, run->rows - first);
    for (size_t i = 0; i < run->data.count; i++) {
        const tensord_tensor *all = &run->data.items[i].tensor;
        tensord_tensor *batch = &run->batch.items[i].tensor;
        size_t bytes = row_bytes(all);
        batch->shape[0] = count;
        for (int64_t row = 0; row < count; row++)
            memcpy((char *)batch->data + ((size_t)row * bytes),
                   (const char *)all->data + ((size_t)run->permutation[first + row] * bytes),
                   bytes);
    }
    if (first + count == run->rows)
        return (place){run->place.epoch + 1, 0};
    return (place){run->place.epoch, first + count};
}

static td_status take_step(training *run) {
    tensord_client *client = run->cli->client;
    tensord_value *result;
    place next = gather_batch(run);
    tensord_value arguments =
        TENSORD_MAP({"graph", tensord_string(run->trainer.name)}, {"feeds", run->feeds},
                    {"place", TENSORD_LIST(tensord_integer(next.epoch), tensord_integer(next.row),
                                           tensord_integer(run->rows))});
    TD_TRY(td_client_status(client, tensord_call(client, "graph.run", arguments, &result),
                            &run->cli->error));
    run->loss_sum += tensord_as_number(tensord_get(tensord_get(result, "outputs"), "loss"));
    run->loss_count++;
    run->step++;
    run->place = next;
    tensord_free(result);
    return TD_OK;
}

/* All the steps of a whole run at this batch size, less those that are still to come. */
static int64_t steps_done(const training *run) {
    int64_t left_in_epoch = (run->rows - run->place.row + run->batch_size - 1) / run->batch_size;
    return ((run->place.epoch + 1) * run->steps_per_epoch) - left_in_epoch;
}

/* A terminal gets one line, redrawn; a file or pipe gets a line at each tenth of the way. */
static void show_progress(training *run, bool is_terminal) {
    double now = td_seconds();
    int64_t done = steps_done(run);
    bool new_tenth = done * 10 / run->total_steps > (done - 1) * 10 / run->total_steps;
    if (!new_tenth && !(is_terminal && now - run->last_drawn > 0.1))
        return;
    char bar[BAR_WIDTH + 1] = {0};
    for (int64_t i = 0; i < BAR_WIDTH; i++)
        bar[i] = i < done * BAR_WIDTH / run->total_steps ? '#' : '-';
    fprintf(stderr,
            "%sepoch %" PRId64 "/%" PRId64 " [%s] %" PRId64 "/%" PRId64
            " steps  loss %.4f  %.1f s%s",
            is_terminal ? "\r" : "", run->shuffled_epoch + 1, run->cli->options.epochs, bar, done,
            run->total_steps, run->loss_sum / (double)run->loss_count, now - run->started,
            is_terminal ? "\x1b[K" : "\n");
    run->last_drawn = now;
    run->loss_sum = 0;
    run->loss_count = 0;
}

static td_status take_steps(training *run) {
    const td_options *options = &run->cli->options;
    bool is_terminal = isatty(STDERR_FILENO);
    td_status status = TD_OK;
    run->started = td_seconds();
    run->last_drawn = run->started;
    while (status == TD_OK && run->place.epoch < options->epochs) {
        status = take_step(run);
        if (status != TD_OK) {
            td_error_prepend(&run->cli->error, "step %" PRId64 ": ", run->step + 1);
            break;
        }
        show_progress(run, is_terminal);
        bool stopping = td_interrupted();
        bool is_due =
            options->save_every ? run->step % options->save_every == 0 : run->place.row == 0;
        if (stopping || is_due || run->place.epoch == options->epochs)
            status = save(run);
        if (stopping && status == TD_OK)
            status = TD_FAIL(&run->cli->error, TD_CANCELLED,
                             "saved after step %" PRId64 "; go on with --resume", run->step);
    }
    fputs(is_terminal ? "\n" : "", stderr);
    return status;
}

static td_status download_weights(const training *run) {
    td_cli *cli = run->cli;
    const tensord_value *listing, *result;
    tensord_value scope = tensord_string(run->trainer.name);
    TD_TRY(td_cli_call(cli, "var.list", TENSORD_MAP({"scope", scope}), &listing));
    listing = tensord_get(listing, "variables");
    td_variable_desc *weights = td_cli_alloc(cli, tensord_length(listing), sizeof *weights);
    if (!weights)
        return TD_RESOURCE_EXHAUSTED;
    size_t count = 0;
    bool has_nibbles = false;
    for (size_t i = 0; i < tensord_length(listing); i++) {
        const char *name = td_text_at(tensord_at(listing, i), "name");
        if (strchr(name, '@')) /* the optimizer's */
            continue;
        TD_TRY(td_cli_call(cli, "var.get",
                           TENSORD_MAP({"name", tensord_string(name)}, {"scope", scope}), &result));
        const tensord_tensor *tensor = tensord_as_tensor(tensord_get(result, "value"));
        if (!tensor)
            return TD_FAIL(&cli->error, TD_UNSUPPORTED, "the variable %s is not a tensor", name);
        has_nibbles |= td_dtype_in((td_dtype)tensor->dtype, TD_NIBBLES);
        weights[count].name = name;
        TD_TRY(td_literal_of(tensor, &cli->arena, &weights[count++].value, &cli->error));
    }
    td_safetensors contents = {weights, count};
    if (has_nibbles) /* Other files stay unsealed, and so can be edited. */
        TD_TRY(td_safetensors_seal(&contents, &cli->arena, &cli->error));
    td_chunk *chunks;
    TD_TRY(td_safetensors_encode(&contents, &cli->arena, &chunks, &count, &cli->error));
    return td_write_chunks(cli, cli->options.output, chunks, count);
}

td_status td_command_train(td_cli *cli) {
    td_options *options = &cli->options;
    training run = {.cli = cli, .shuffled_epoch = -1};
    if (!options->server && !options->data_dir)
        options->data_dir = TD_PRIVATE_DATA_DIR;
    TD_TRY(name_checkpoint(&run));
    TD_TRY(create_trainer(&run));
    if (options->output)
        TD_TRY(td_check_writable(cli, options->output));
    TD_TRY(read_data(&run));
    td_catch_interrupts();
    TD_TRY(resume(&run));
    TD_TRY(take_steps(&run));
    if (options->output)
        TD_TRY(download_weights(&run));

    printf("Trained for %" PRId64 " steps; the checkpoint '%s' is in ", run.step, run.checkpoint);
    td_print_text(stdout, options->data_dir ?: "the server's data folder");
    putchar('\n');
    return TD_OK;
}
