#include "server/models/catalog/version_list.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MOST_DIGITS 18

td_status td_version_list_append(td_version_list *list, size_t keep, td_arena *arena,
                                 td_error *error) {
    size_t older = TD_MIN(list->numbers.count, keep - 1);
    int64_t *numbers = td_arena_alloc(arena, older + 1, sizeof *numbers, error);
    if (!numbers)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < older; i++)
        numbers[i] = list->numbers.items[list->numbers.count - older + i];
    numbers[older] = ++list->last;
    list->numbers = (td_ints){numbers, older + 1};
    return TD_OK;
}

td_status td_version_list_remove(td_version_list *list, const char *name, int64_t number,
                                 td_arena *arena, td_error *error) {
    if (list->numbers.count == 0)
        return TD_FAIL(error, TD_NOT_FOUND, "there is no published model \"%s\"", name);
    int64_t *numbers = td_arena_alloc(arena, list->numbers.count, sizeof *numbers, error);
    if (!numbers)
        return TD_RESOURCE_EXHAUSTED;
    size_t count = 0;
    for (size_t i = 0; i < list->numbers.count; i++)
        if (number != 0 && list->numbers.items[i] != number)
            numbers[count++] = list->numbers.items[i];
    if (count == list->numbers.count)
        return TD_FAIL(error, TD_NOT_FOUND, "the published model \"%s\" has no version %" PRId64,
                       name, number);
    list->numbers = (td_ints){numbers, count};
    return TD_OK;
}

int64_t td_parse_version(const char *text, const char **rest) {
    size_t digits = strspn(text, "0123456789");
    *rest = text + digits;
    return digits > 0 && digits <= MOST_DIGITS && *text != '0' ? strtoll(text, NULL, 10) : 0;
}

bool td_parse_version_reference(const char *text, td_version_reference *parsed) {
    size_t length = strcspn(text, "@");
    if (length > TD_MAX_FILE_NAME)
        return false;
    memcpy(parsed->name, text, length);
    parsed->name[length] = '\0';
    parsed->number = 0;
    if (text[length] == '\0')
        return true;
    const char *rest = NULL;
    parsed->number = td_parse_version(text + length + 1, &rest);
    return parsed->number > 0 && *rest == '\0';
}
