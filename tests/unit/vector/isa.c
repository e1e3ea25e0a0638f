#include "fenced.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

Test(isa, each_that_the_host_has_is_found_however_it_is_typed) {
    EACH_ISA(isa) {
        char name[32];
        snprintf(name, sizeof name, " %s\r\n", td_isa_name(isa));
        name[1] -= 'a' - 'A';
        td_isa found = TD_ISA_COUNT;
        td_error error;
        cr_assert_eq(td_isa_find(name, &found, &error), TD_OK);
        cr_assert_eq(found, isa);
    }
}

Test(isa, one_that_the_host_lacks_is_unsupported) {
    if (td_isa_best() == TD_ISA_COUNT - 1)
        cr_skip_test("this host has every instruction set");
    td_isa found;
    td_error error;
    cr_assert_eq(td_isa_find(td_isa_name(TD_ISA_COUNT - 1), &found, &error), TD_UNSUPPORTED);
}

Test(isa, an_unknown_override_is_an_error_that_lists_the_choices) {
    td_error error;
    setenv("TENSORD_ISA", "mmx", 1);
    cr_assert_eq(td_isa_check_override(&error), TD_INVALID_ARGUMENT);
    cr_assert(strstr(error.message, "TENSORD_ISA") && strstr(error.message, "mmx"));
    cr_assert(strstr(error.message, td_isa_name(td_isa_best())));
}
