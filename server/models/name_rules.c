#include "server/models/name_rules.h"

#include <string.h>

td_status td_check_new_name(const char *name, td_error *error) {
    if (!*name)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "a name cannot be empty");
    if (strchr(name, '@'))
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "\"%.200s\" has an '@', which only names that the server makes may have",
                       name);
    return TD_OK;
}
