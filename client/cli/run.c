/* tensorctl run: a model's outputs, printed and written as .npy files. */
#include "client/cli/compare.h"
#include "client/cli/files.h"
#include "client/cli/json.h"
#include "client/cli/model.h"
#include "client/cli/print.h"

#include <string.h>

/* A value's name may be anything, "../x" included. Escaping as a URL does keeps it in the folder,
 * and apart from every other name. NULL when memory runs out. */
static char *file_stem(td_cli *cli, const char *name) {
    char *stem = td_cli_alloc(cli, (3 * strlen(name)) + 1, 1), *end = stem;
    for (const unsigned char *at = (const unsigned char *)name; stem && *at; at++) {
        if (*at < ' ' || strchr("%/\\[]\x7F", *at) || (*at == '.' && end == stem))
            end += sprintf(end, "%%%02X", *at);
        else
            *end++ = (char)*at;
    }
    return stem;
}

static td_status write_file(td_cli *cli, const char *stem, const char *part,
                            const tensord_tensor *tensor) {
    const char *path =
        td_arena_printf(&cli->arena, &cli->error, "%s/%s%s.npy", cli->options.output, stem, part);
    return path ? td_write_npy(cli, path, tensor) : TD_RESOURCE_EXHAUSTED;
}

static td_status write_integers(td_cli *cli, const char *stem, const char *part,
                                const int64_t *integers, size_t count) {
    return write_file(cli, stem, part,
                      &(tensord_tensor){TENSORD_INT64, 1, {(int64_t)count}, integers});
}

/* What is not one dense tensor takes several files: NAME[0], NAME[rows], NAME[lod0]. */
static td_status write_output(td_cli *cli, const tensord_entry *output) {
    char part[32];
    const char *stem = file_stem(cli, output->key);
    if (!stem)
        return TD_RESOURCE_EXHAUSTED;
    const tensord_value *items = tensord_get(&output->value, "items");
    for (size_t i = 0; i < tensord_length(items); i++) {
        const tensord_tensor *item = tensord_as_tensor(tensord_at(items, i));
        if (!item)
            break;
        snprintf(part, sizeof part, "[%zu]", i);
        TD_TRY(write_file(cli, stem, part, item));
    }
    const tensord_tensor *tensor = tensord_as_tensor(&output->value);
    if (!tensor)
        return TD_OK;
    if (tensor->rows)
        TD_TRY(write_integers(cli, stem, "[rows]", tensor->rows, (size_t)tensor->shape[0]));
    for (size_t level = 0; level < tensor->levels; level++) {
        snprintf(part, sizeof part, "[lod%zu]", level);
        TD_TRY(
            write_integers(cli, stem, part, tensor->lod[level].offsets, tensor->lod[level].count));
    }
    return write_file(cli, stem, "", tensor);
}

td_status td_command_run(td_cli *cli) {
    const td_options *options = &cli->options;
    td_cli_model model;
    td_cli_inputs inputs;
    tensord_value feeds, fetch;
    const tensord_value *result;
    TD_TRY(td_cli_model_open(cli, &model));
    TD_TRY(td_cli_inputs_read(cli, &model, &inputs));
    TD_TRY(td_cli_feeds(cli, inputs, &feeds));
    TD_TRY(td_cli_strings(cli, options->fetches, &fetch));
    TD_TRY(
        td_cli_call(cli, "graph.run",
                    TENSORD_MAP({"graph", tensord_string(model.name)}, {"feeds", feeds},
                                {"fetch", fetch}, {"profile", tensord_boolean(options->profile)}),
                    &result));
    if (model.source)
        TD_TRY(td_report_errors(cli, model.source, feeds, fetch, result));

    if (options->output)
        TD_TRY(td_make_folders(cli, options->output));
    const tensord_value *outputs = tensord_get(result, "outputs");
    for (size_t i = 0; outputs && outputs->type == TENSORD_TYPE_MAP && i < outputs->count; i++) {
        if (options->output)
            TD_TRY(write_output(cli, &outputs->entries[i]));
        td_print_text(stdout, outputs->entries[i].key);
        fputs(": ", stdout);
        td_print_value(stdout, &outputs->entries[i].value);
        putchar('\n');
    }
    const tensord_value *profile = tensord_get(result, "profile");
    return options->profile && profile ? td_json_write(cli, profile, options->profile) : TD_OK;
}
