/* JSON that a client sent, parsed within an account's quota. For the files of this folder. */
#pragma once

#include "protocol/base/file.h"

#include <jansson.h>

typedef struct {
    json_t *root;
    td_account *account;
    size_t charged;
} td_parsed_json;

/* On success the caller owes a td_parsed_json_clear. Strings may hold NULs. Text that is not JSON
 * is TD_DATA_LOSS, in a message that calls it `what`. */
TD_MUST_USE td_status td_parsed_json_load(td_chunk text, const char *what, td_account *account,
                                          td_parsed_json *json, td_error *error);
void td_parsed_json_clear(td_parsed_json *json);

/* Refunds what was charged for values that are now freed. If that is much, it first has malloc
 * return their pages, which nothing would count any more. */
void td_json_refund(td_account *account, size_t charged);

/* The text of a string without NULs; NULL for anything else. */
const char *td_json_name(const json_t *value);
