#include "protocol/onnx/marks/fx.h"

#include "protocol/base/text.h"

#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
#define NAME_CHARACTERS DIGITS "_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

/* No op has so long a name. Reading no further keeps each comparison short. */
#define LONGEST_OP ((size_t)128)

/* What follows `prefix`, if the text starts with it; else NULL. */
static const char *after(const char *text, const char *prefix) {
    return td_starts_with(text, prefix) ? text + strlen(prefix) : NULL;
}

static td_status copy_part(td_onnx_importer *importer, const char *start, size_t length,
                           const char **part) {
    TD_TRY(td_onnx_check_budget(importer, length));
    *part = td_arena_string(importer->arena, start, length, importer->error);
    return *part ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

static td_status append_part(td_onnx_importer *importer, td_onnx_list *list, const char *start,
                             size_t length) {
    const char *part;
    TD_TRY(copy_part(importer, start, length, &part));
    return td_onnx_append(importer, list, (const void *)&part, sizeof part);
}

/* Reads items that are separated by commas, up to the bracket that closes their list, and leaves
 * `*rest` there or at the end of the text. */
static td_status parse_items(td_onnx_importer *importer, const char **rest, td_strings *items) {
    td_onnx_list list = {0};
    const char *start = *rest, *at = start;
    for (size_t depth = 0;; at++) {
        bool closes = *at == ')' || *at == ']' || *at == '}';
        bool ends_list = *at == '\0' || (closes && depth == 0);
        if (ends_list || (*at == ',' && depth == 0)) {
            start += strspn(start, " ");
            if (start < at && list.count < TD_FX_MAX_ARGUMENTS)
                TD_TRY(append_part(importer, &list, start, (size_t)(at - start)));
            start = at + 1;
        }
        if (ends_list)
            break;
        if (*at == '(' || *at == '[' || *at == '{')
            depth++;
        else if (closes)
            depth--;
    }
    *rest = at;
    *items = (td_strings){list.items, list.count};
    return TD_OK;
}

static td_status parse_operands(td_onnx_importer *importer, const char *text,
                                td_strings *operands) {
    td_onnx_list list = {0};
    for (const char *sign = strchr(text, '%'); sign; sign = strchr(sign + 1, '%')) {
        size_t length = strspn(sign + 1, NAME_CHARACTERS);
        if (length > 0)
            TD_TRY(append_part(importer, &list, sign + 1, length));
    }
    *operands = (td_strings){list.items, list.count};
    return TD_OK;
}

td_status td_fx_parse_call(td_onnx_importer *importer, const char *text, td_fx_call *call) {
    static const char before_target[] = "[target=", before_arguments[] = "](args = (";
    *call = (td_fx_call){.op = ""};
    const char *name = after(text, "%"), *target = strstr(text, before_target);
    const char *rest = target ? strstr(target, before_arguments) : NULL;
    if (!name || !rest)
        return TD_OK;
    TD_TRY(copy_part(importer, name, strspn(name, NAME_CHARACTERS), &call->name));
    target += strlen(before_target);
    const char *op = after(target, "torch.ops.aten.");
    size_t length = op ? strspn(op, NAME_CHARACTERS) : (size_t)(rest - target);
    TD_TRY(copy_part(importer, op ? op : target, TD_MIN(length, LONGEST_OP), &call->op));

    rest += strlen(before_arguments);
    TD_TRY(parse_operands(importer, rest, &call->operands));
    TD_TRY(parse_items(importer, &rest, &call->arguments));
    rest = after(rest, "), kwargs = {");
    return rest ? parse_items(importer, &rest, &call->keywords) : TD_OK;
}

const char *td_fx_argument(const td_fx_call *call, size_t position, const char *keyword) {
    if (position < call->arguments.count)
        return call->arguments.items[position];
    for (size_t i = 0; keyword && i < call->keywords.count; i++) {
        const char *rest = after(call->keywords.items[i], keyword);
        const char *value = rest ? after(rest, ": ") : NULL;
        if (value)
            return value;
    }
    return "None";
}

const char *td_fx_operand(const char *argument) {
    return after(argument, "%");
}

bool td_fx_is_batch_norm(const td_fx_call *call) {
    return strstr(call->op, "batch_norm") != NULL;
}

double td_fx_attention_dropout(const td_fx_call *call) {
    enum { RATE = 4 };
    bool is_attention = strcmp(call->op, "scaled_dot_product_attention") == 0;
    return is_attention ? strtod(td_fx_argument(call, RATE, "dropout_p"), NULL) : 0;
}

const char *td_fx_last_part(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? dot + 1 : name;
}

static bool is_among(const char *word, size_t length, const char *words) {
    while (*words) {
        size_t size = strcspn(words, " ");
        if (size == length && strncmp(words, word, length) == 0)
            return true;
        words += size + (words[size] == ' ');
    }
    return false;
}

bool td_fx_is_among(const char *word, const char *words) {
    return is_among(word, strnlen(word, LONGEST_OP), words);
}

bool td_fx_is_named_after(const char *name, const char *ops) {
    if (strnlen(name, LONGEST_OP) == LONGEST_OP)
        return false;
    const char *last = strrchr(name, '_');
    bool is_numbered = last && last[1] && last[1 + strspn(last + 1, DIGITS)] == '\0';
    return is_among(name, is_numbered ? (size_t)(last - name) : strlen(name), ops);
}

td_status td_fx_parse_names(td_onnx_importer *importer, td_onnx_bytes text, td_strings *names) {
    td_onnx_list list = {0};
    const char *rest;
    TD_TRY(td_onnx_text(importer, text, &rest));
    for (;;) {
        const char *open = strchr(rest, '\'');
        const char *close = open ? strchr(open + 1, '\'') : NULL;
        if (!close)
            break;
        TD_TRY(append_part(importer, &list, open + 1, (size_t)(close - open - 1)));
        rest = close + 1;
    }
    *names = (td_strings){list.items, list.count};
    return TD_OK;
}

td_status td_fx_split_lines(td_onnx_importer *importer, td_onnx_bytes text, td_onnx_list *lines) {
    for (size_t start = 0, length; start < text.len; start += length + 1) {
        const uint8_t *end = memchr(text.data + start, '\n', text.len - start);
        length = end ? (size_t)(end - text.data) - start : text.len - start;
        const char *line;
        TD_TRY(td_onnx_text(importer, (td_onnx_bytes){length, text.data + start}, &line));
        if (length > 0)
            TD_TRY(td_onnx_append(importer, lines, (const void *)&line, sizeof line));
    }
    return TD_OK;
}

bool td_fx_parse_spec(char *line, td_fx_spec *spec) {
    char *colon = strstr(line, ": ");
    if (!colon)
        return false;
    *colon = '\0';
    char *kind = colon + 2, *rest = kind + strcspn(kind, " ");
    *spec = (td_fx_spec){line, kind, .is_persistent = !strstr(rest, " persistent=False")};
    const char *target = after(rest, " target='");
    char *end = strrchr(rest, '\'');
    if (target && end >= target) {
        *end = '\0';
        spec->target = target;
    }
    *rest = '\0';
    return true;
}

td_onnx_bytes td_onnx_metadata(Td__Onnx__Entry *const *entries, size_t count, const char *key) {
    for (size_t i = 0; i < count; i++)
        if (td_onnx_text_is(entries[i]->key, key))
            return entries[i]->value;
    return (td_onnx_bytes){0};
}
