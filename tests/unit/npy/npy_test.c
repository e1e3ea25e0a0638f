/* Headers that NumPy would not write. What it does write is tested with it, through tensorctl. */
#include "protocol/npy/npy.h"

#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

static td_arena arena;
static td_error error;
static td_literal literal;

static void clear_arena(void) {
    td_arena_clear(&arena);
}

TestSuite(npy, .fini = clear_arena);

static size_t compose(char *file, const char *header, const void *data, size_t bytes) {
    size_t length = strlen(header);
    memcpy(file, (char[]){'\x93', 'N', 'U', 'M', 'P', 'Y', 1, 0, (char)length, 0}, 10);
    memcpy(stpcpy(file + 10, header), data, bytes);
    return 10 + length + bytes;
}

Test(npy, keys_come_in_any_order_with_any_quotes_and_python_2_sizes) {
    char file[256];
    size_t bytes = compose(file, "{ \"shape\" : (2L,3L) ,'fortran_order':True, 'descr':'>i2'}\r\n",
                           "\0\1\0\4\0\2\0\5\0\3\1\0", 12);
    cr_assert_eq(td_npy_decode(file, bytes, &arena, &literal, &error), TD_OK, "%s", error.message);
    cr_assert(td_shape_equal(&literal.shape, &TD_SHAPE(2, 3)));
    cr_assert_eq(literal.dtype, TD_INT16);
    cr_assert_arr_eq(literal.data, ((int16_t[]){1, 2, 3, 4, 5, 256}), 12);
}

Test(npy, a_bad_header_is_refused_with_its_cause) {
    static const char *const cases[][2] = {
        {"{'descr': '<f4', 'shape': (1,)}", "the keys"},
        {"{'descr': '<f4', 'order': False}", "the keys"},
        {"{'descr': '<c8'}", "'<c8'"},
        {"{'descr': [('a', '<f4')]}", "named fields"},
        {"{'shape': (-1,)}", "a size"},
        {"{'shape': (1 2)}", "in the shape"},
        {"{'shape': (99999999999999999999,)}", "too large"},
        {"{'fortran_order': 1}", "True or False"},
        {"{'descr': '<f4', 'fortran_order': True, 'shape': (1000000000000,)}", "has 4 bytes"},
        {"{'descr': '<f4', 'fortran_order': False, 'shape': (0,)}", "takes 0"},
    };
    for (size_t i = 0; i < TD_COUNT_OF(cases); i++) {
        char file[256];
        size_t bytes = compose(file, cases[i][0], "data", 4);
        cr_assert_neq(td_npy_decode(file, bytes, &arena, &literal, &error), TD_OK);
        cr_assert_not_null(strstr(error.message, cases[i][1]), "%s", error.message);
    }
}

Test(npy, a_file_cut_short_anywhere_is_refused) {
    char file[256];
    size_t bytes =
        compose(file, "{'descr': '<f4', 'fortran_order': False, 'shape': ()}", "data", 4);
    cr_assert_eq(td_npy_decode(file, bytes, &arena, &literal, &error), TD_OK);
    for (size_t kept = 1; kept < bytes; kept++) {
        char *exact = memcpy(malloc(kept), file, kept); /* so that a sanitizer sees an overrun */
        cr_assert_eq(td_npy_decode(exact, kept, &arena, &literal, &error), TD_INVALID_ARGUMENT);
        free(exact);
    }
}
