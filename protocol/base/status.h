/* The status that every fallible function returns, and the message that explains it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TD_MUST_USE __attribute__((warn_unused_result))
#define TD_PRINTF(string, first) __attribute__((format(printf, string, first)))
/* For a function off the usual path, whose frame and registers its caller should not pay for; and
 * for one that, besides, is seldom called or only reports a failure. */
#define TD_OUT_OF_LINE __attribute__((noinline))
#define TD_COLD __attribute__((cold, noinline))
#define TD_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define TD_MIN(a, b) ((a) < (b) ? (a) : (b))
#define TD_MAX(a, b) ((a) > (b) ? (a) : (b))

#define TD_FAILURES(X)                                                                             \
    X(TD_INVALID_ARGUMENT, "invalid_argument")                                                     \
    X(TD_INVALID_TYPE, "invalid_type")                                                             \
    X(TD_NOT_FOUND, "not_found")                                                                   \
    X(TD_ALREADY_EXISTS, "already_exists")                                                         \
    X(TD_UNSUPPORTED, "unsupported")                                                               \
    X(TD_FAILED_PRECONDITION, "failed_precondition")                                               \
    X(TD_RESOURCE_EXHAUSTED, "resource_exhausted")                                                 \
    X(TD_DEADLINE_EXCEEDED, "deadline_exceeded")                                                   \
    X(TD_CANCELLED, "cancelled")                                                                   \
    X(TD_UNAUTHENTICATED, "unauthenticated")                                                       \
    X(TD_PERMISSION_DENIED, "permission_denied")                                                   \
    X(TD_UNAVAILABLE, "unavailable")                                                               \
    X(TD_DATA_LOSS, "data_loss")                                                                   \
    X(TD_INTERNAL, "internal")

typedef enum {
    TD_OK,
#define TD_ENUMERATE(status, name) status,
    TD_FAILURES(TD_ENUMERATE)
#undef TD_ENUMERATE
        TD_STATUS_COUNT
} td_status;

/* A fault of shape, as data: the check that failed, and the two numbers that it found at odds. */
typedef struct {
    const char *function; /* NULL if the failure was not noted as a mismatch */
    int line;
    int64_t numbers[2];
} td_mismatch;

/* Owned by the request. */
typedef struct {
    char message[2048];   /* always valid UTF-8; what does not fit is cut */
    td_mismatch mismatch; /* td_error_set clears it */
} td_error;

/* The name on the wire, such as "not_found". */
const char *td_status_name(td_status status);

/* TD_INTERNAL for a name that is not in the list. */
td_status td_status_from_name(const char *name, size_t length);

bool td_is_utf8(const char *text);

TD_COLD void td_error_set(td_error *error, const char *format, ...) TD_PRINTF(2, 3);
TD_COLD void td_error_append(td_error *error, const char *format, ...) TD_PRINTF(2, 3);
TD_COLD void td_error_prepend(td_error *error, const char *format, ...) TD_PRINTF(2, 3);

/* Sets the message and yields the status: `return TD_FAIL(error, TD_NOT_FOUND, "no %s", name);` */
#define TD_FAIL(error, status, ...) (td_error_set((error), __VA_ARGS__), (status))

/* Fails with TD_INVALID_ARGUMENT, for a check whose outcome depends on nothing that can vary but
 * `a` and `b`: two sizes, say, or an axis and a rank. TD_NOTE_MISMATCH is for a message that is
 * set. */
#define TD_FAIL_MISMATCH(error, a, b, ...)                                                         \
    (td_error_set((error), __VA_ARGS__), TD_NOTE_MISMATCH(error, a, b))
#define TD_NOTE_MISMATCH(error, a, b)                                                              \
    ((error)->mismatch = (td_mismatch){__func__, __LINE__, {(int64_t)(a), (int64_t)(b)}},          \
     TD_INVALID_ARGUMENT)

/* Returns from the calling function unless the expression is TD_OK. */
#define TD_TRY(expression)                                                                         \
    do {                                                                                           \
        td_status tried_ = (expression);                                                           \
        if (tried_ != TD_OK)                                                                       \
            return tried_;                                                                         \
    } while (0)
