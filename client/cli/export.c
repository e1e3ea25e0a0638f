/* tensorctl export: a model as an ONNX file. Each file arrives in a hidden draft, and none is
 * renamed until all are whole. */
#include "client/cli/files.h"
#include "client/cli/model.h"
#include "client/cli/print.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PIECE_BYTES = 8 << 20 };
enum { MODEL, EXTERNAL_DATA, MOST_FILES };

typedef struct {
    const char *path, *draft;
    const char *name; /* on the server: the end of the path */
    int64_t bytes;
} download;

static const char *last_component(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* The paths are made here, so that no reply can choose where tensorctl writes. */
static td_status choose_paths(td_cli *cli, const char *suffix, download *file) {
    const char *path = cli->options.operands.items[1], *fresh = NULL;
    TD_TRY(td_cli_fresh_name(cli, &fresh));
    int folder_length = (int)(last_component(path) - path);
    file->path = td_arena_printf(&cli->arena, &cli->error, "%s%s", path, suffix);
    file->draft = td_arena_printf(&cli->arena, &cli->error, "%.*s.%s", folder_length, path, fresh);
    if (!file->path || !file->draft)
        return TD_RESOURCE_EXHAUSTED;
    file->name = last_component(file->path);
    return TD_OK;
}

/* Renaming a draft would put a file in the place of a pipe, a device or a link. */
static td_status check_replaceable(td_cli *cli, const char *path) {
    struct stat about;
    if (lstat(path, &about) == 0 && !S_ISREG(about.st_mode))
        return TD_FAIL(&cli->error, TD_INVALID_ARGUMENT, "%s exists, and is not a regular file",
                       path);
    return TD_OK;
}

static td_status append_piece(td_cli *cli, const download *file, int64_t offset, FILE *draft) {
    int64_t size = TD_MIN(file->bytes - offset, PIECE_BYTES);
    tensord_value arguments =
        TENSORD_MAP({"name", tensord_string(file->name)}, {"offset", tensord_integer(offset)},
                    {"size", tensord_integer(size)});
    tensord_value *result = NULL;
    TD_TRY(td_client_status(
        cli->client, tensord_call(cli->client, "download.read", arguments, &result), &cli->error));
    const tensord_value *data = tensord_get(result, "data");
    td_status status = TD_OK;
    if (!data || data->type != TENSORD_TYPE_BYTES || data->count != (size_t)size)
        status = TD_FAIL(&cli->error, TD_DATA_LOSS, "the server sent another piece than was asked");
    else if (fwrite(data->bytes, 1, data->count, draft) != data->count)
        status = td_file_failure(cli, file->path);
    tensord_free(result);
    return status;
}

static td_status write_draft(td_cli *cli, const download *file) {
    FILE *draft = fopen(file->draft, "wbxe");
    if (!draft)
        return td_file_failure(cli, file->path);
    td_status status = TD_OK;
    for (int64_t offset = 0; status == TD_OK && offset < file->bytes; offset += PIECE_BYTES)
        status = td_interrupted() ? TD_FAIL(&cli->error, TD_CANCELLED, "interrupted")
                                  : append_piece(cli, file, offset, draft);
    if (status == TD_OK && (fflush(draft) != 0 || fsync(fileno(draft)) != 0))
        status = td_file_failure(cli, file->path);
    if (fclose(draft) != 0 && status == TD_OK)
        status = td_file_failure(cli, file->path);
    return status;
}

static td_status save_together(td_cli *cli, const download *files, int count) {
    for (int i = 0; i < count; i++) {
        TD_TRY(write_draft(cli, &files[i]));
        TD_TRY(td_cli_call(cli, "download.drop",
                           TENSORD_MAP({"name", tensord_string(files[i].name)}), NULL));
    }
    for (int i = count; i-- > 0;) /* The model comes last, since it refers to its data. */
        if (rename(files[i].draft, files[i].path) != 0)
            return td_file_failure(cli, files[i].path);
    return TD_OK;
}

td_status td_command_export(td_cli *cli) {
    const td_options *options = &cli->options;
    download files[MOST_FILES] = {0};
    TD_TRY(choose_paths(cli, "", &files[MODEL]));
    TD_TRY(choose_paths(cli, ".data", &files[EXTERNAL_DATA]));
    TD_TRY(td_check_writable(cli, files[MODEL].path));
    TD_TRY(check_replaceable(cli, files[MODEL].path));
    TD_TRY(check_replaceable(cli, files[EXTERNAL_DATA].path));
    td_cli_model model;
    const tensord_value *result;
    TD_TRY(td_cli_model_open(cli, &model));
    TD_TRY(td_cli_call(cli, "graph.export",
                       TENSORD_MAP({"graph", tensord_string(model.name)},
                                   {"file", tensord_string(files[MODEL].name)},
                                   {"merge", tensord_boolean(!options->no_merge)},
                                   {"external_data", tensord_boolean(options->external_data)}),
                       &result));
    const tensord_value *sizes = tensord_get(result, "files");
    int count = 0;
    for (const tensord_value *size;
         count < MOST_FILES && (size = tensord_get(sizes, files[count].name)); count++)
        files[count].bytes = size->type == TENSORD_TYPE_INTEGER ? size->integer : 0;
    if (count == 0)
        return TD_FAIL(&cli->error, TD_DATA_LOSS, "the server's reply lists no model");

    td_catch_interrupts();
    td_status status = save_together(cli, files, count);
    for (int i = 0; i < count; i++) {
        if (status != TD_OK) {
            unlink(files[i].draft);
            continue;
        }
        td_print_text(stdout, files[i].path);
        printf(": %" PRId64 " bytes\n", files[i].bytes);
    }
    return status;
}
