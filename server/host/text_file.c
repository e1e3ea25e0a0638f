#include "server/host/text_file.h"

#include "protocol/base/memory.h"
#include "protocol/base/text.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#define LONGEST_FILE ((size_t)16 << 20)
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define NO_BREAK_SPACE "\xc2\xa0"

char *td_trim(char *text) {
    text += strspn(text, " \t");
    size_t length = strlen(text);
    while (length > 0 && strchr(" \t", text[length - 1]))
        text[--length] = '\0';
    return text;
}

static void normalise(char *text) {
    char *to = text;
    while (*text) {
        if (td_starts_with(text, BYTE_ORDER_MARK)) {
            text += strlen(BYTE_ORDER_MARK);
        } else if (td_starts_with(text, NO_BREAK_SPACE)) {
            text += strlen(NO_BREAK_SPACE);
            *to++ = ' ';
        } else if (*text == '\r') {
            text += text[1] == '\n' ? 2 : 1;
            *to++ = '\n';
        } else {
            *to++ = *text++;
        }
    }
    *to = '\0';
}

static td_status read_text(const char *path, char *text, size_t *size, td_error *error) {
    FILE *file = fopen(path, "re");
    int failure = file ? 0 : errno;
    if (file) {
        *size = fread(text, 1, LONGEST_FILE, file);
        failure = ferror(file) ? errno : 0;
        fclose(file);
    }
    text[*size] = '\0';
    if (failure)
        return TD_FAIL(error, TD_NOT_FOUND, "cannot read %s: %s", path, strerror(failure));
    if (*size == LONGEST_FILE)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "%s has %zu bytes or more", path, LONGEST_FILE);
    if (strlen(text) != *size)
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "%s holds NUL bytes, as UTF-16 does; save it as UTF-8", path);
    return TD_OK;
}

td_status td_text_file_read(const char *path,
                            td_status (*take)(void *context, char *line, td_error *), void *context,
                            td_error *error) {
    char *text = td_alloc(NULL, LONGEST_FILE + 1, error);
    if (!text)
        return TD_RESOURCE_EXHAUSTED;
    size_t size = 0;
    td_status status = read_text(path, text, &size, error);
    normalise(text);
    char *rest = text;
    for (size_t number = 1; status == TD_OK && rest; number++) {
        char *line = td_trim(strsep(&rest, "\n"));
        if (!*line || *line == '#')
            continue;
        status = take(context, line, error);
        if (status != TD_OK)
            td_error_prepend(error, "%s:%zu: ", path, number);
    }
    explicit_bzero(text, size); /* It may hold secrets. */
    td_free(text);
    return status;
}
