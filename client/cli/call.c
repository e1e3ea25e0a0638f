/* The commands that are little more than one request: call, ops and health. */
#include "client/cli/files.h"
#include "client/cli/json.h"
#include "client/cli/print.h"
#include "client/cli/private_server.h"

#include <string.h>

enum { HEALTH_TIMEOUT_S = 5 };

td_status td_command_call(td_cli *cli) {
    td_words operands = cli->options.operands;
    const char *text = operands.count > 1 ? operands.items[1] : "{}", *source = "the arguments";
    if (text[0] == '@' || strcmp(text, "-") == 0) {
        source = text[0] == '@' ? text + 1 : text;
        TD_TRY(td_read_text(cli, source, &text));
    }
    tensord_value arguments;
    const tensord_value *result;
    TD_TRY(td_json_parse(cli, text, source, &arguments));
    if (!cli->options.server && !cli->options.data_dir) {
        cli->options.data_dir = TD_PRIVATE_DATA_DIR;
        cli->options.defers_data_dir = true;
    }
    TD_TRY(td_cli_connect(cli));
    TD_TRY(td_cli_call(cli, operands.items[0], arguments, &result));
    return td_json_write(cli, result, NULL);
}

/* A line for each key, and one for each map in a list. */
static void print_description(const tensord_value *op) {
    enum { INDENT = 8 };
    for (size_t i = 0; op->type == TENSORD_TYPE_MAP && i < op->count; i++) {
        const tensord_value *value = &op->entries[i].value, *item = tensord_at(value, 0);
        td_print_gap(stdout, td_print_text(stdout, op->entries[i].key), INDENT);
        if (!item || item->type != TENSORD_TYPE_MAP) {
            td_print_value(stdout, value);
            putchar('\n');
            continue;
        }
        for (size_t at = 0; at < tensord_length(value); at++) {
            if (at > 0)
                td_print_gap(stdout, 0, INDENT);
            td_print_value(stdout, tensord_at(value, at));
            putchar('\n');
        }
    }
}

td_status td_command_ops(td_cli *cli) {
    td_words operands = cli->options.operands;
    const tensord_value *result;
    TD_TRY(td_cli_connect(cli));
    if (operands.count)
        TD_TRY(td_cli_call(cli, "op.describe",
                           TENSORD_MAP({"op", tensord_string(operands.items[0])}), &result));
    else
        TD_TRY(td_cli_call(cli, "op.list", tensord_nil(), &result));
    if (cli->options.json)
        return td_json_write(cli, result, NULL);
    if (operands.count)
        print_description(result);
    const tensord_value *ops = tensord_get(result, "ops");
    for (size_t i = 0; i < tensord_length(ops); i++) {
        td_print_value(stdout, tensord_at(ops, i));
        putchar('\n');
    }
    return TD_OK;
}

td_status td_command_health(td_cli *cli) {
    if (cli->options.timeout == 0)
        cli->options.timeout = HEALTH_TIMEOUT_S;
    TD_TRY(td_cli_connect(cli));
    TD_TRY(td_cli_call(cli, "server.ping", tensord_nil(), NULL));
    puts("ok");
    return TD_OK;
}
