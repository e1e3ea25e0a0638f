#include "protocol/safetensors/json.h"

#include <malloc.h>
#include <string.h>

/* Jansson allocates for itself, so the account is charged with the most that it can take for a byte
 * of text, which is for a list of empty objects. */
#define JANSSON_BYTES_PER_BYTE 96

#define WORTH_TRIMMING ((size_t)8 << 20)

void td_json_refund(td_account *account, size_t charged) {
    if (charged >= WORTH_TRIMMING)
        malloc_trim(0);
    td_account_refund(account, charged);
}

td_status td_parsed_json_load(td_chunk text, const char *what, td_account *account,
                              td_parsed_json *json, td_error *error) {
    *json = (td_parsed_json){.account = account, .charged = text.bytes * JANSSON_BYTES_PER_BYTE};
    TD_TRY(td_account_charge(account, json->charged, error));
    json_error_t fault;
    json->root = json_loadb(text.data, text.bytes, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &fault);
    if (json->root)
        return TD_OK;
    td_json_refund(account, json->charged);
    switch (json_error_code(&fault)) {
    case json_error_null_byte_in_key:
        return TD_FAIL(error, TD_UNSUPPORTED, "%s has a name or key with a NUL in it", what);
    case json_error_numeric_overflow:
        return TD_FAIL(error, TD_UNSUPPORTED, "%s has a number that is too large: %s", what,
                       fault.text);
    default:
        return TD_FAIL(error, TD_DATA_LOSS, "%s is not JSON in UTF-8: line %d: %s", what,
                       fault.line, fault.text);
    }
}

void td_parsed_json_clear(td_parsed_json *json) {
    json_decref(json->root);
    td_json_refund(json->account, json->charged);
}

const char *td_json_name(const json_t *value) {
    const char *text = json_string_value(value);
    return text && strlen(text) == json_string_length(value) ? text : NULL;
}
