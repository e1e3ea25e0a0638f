#include "compute/cpu/isa.h"
#include "compute/collective/group.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define OVERRIDE "TENSORD_ISA"
#define NAME_OF(isa, ...) #isa,

static const char *const names[] = {TD_ISAS(NAME_OF, )};
static td_isa chosen;

const char *td_isa_name(td_isa isa) {
    return names[isa];
}

td_isa td_isa_best(void) {
#if defined(__x86_64__)
    __builtin_cpu_init();
    /* Every processor with both also has F16C, which converts float16. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return TD_ISA_BASELINE;
#ifndef TD_PORTABLE_AVX512
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl"))
        return TD_ISA_AVX2;
#endif
#endif
    return TD_ISA_COUNT - 1;
}

static const char *skip_spaces(const char *text) {
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

static bool spells(const char *text, const char *name) {
    text = skip_spaces(text);
    size_t length = strlen(name);
    return strncasecmp(text, name, length) == 0 && *skip_spaces(text + length) == '\0';
}

static td_status find_among(const td_isa_choices *choices, const char *name, int *choice,
                            td_error *error) {
    int found = 0;
    while (found < choices->count && !spells(name, choices->names[found]))
        found++;
    if (choices->available & TD_ONLY(found)) {
        *choice = found;
        return TD_OK;
    }
    bool known = found < choices->count;
    td_error_set(error, "the instruction set \"%.64s\" is %s; this host has", name,
                 known ? "not available" : "unknown");
    for (int other = 0; other < choices->count; other++)
        if (choices->available & TD_ONLY(other))
            td_error_append(error, "%s %s", other ? "," : "", choices->names[other]);
    return known ? TD_UNSUPPORTED : TD_INVALID_ARGUMENT;
}

static td_isa_choices ladder(void) {
    return (td_isa_choices){names, TD_ISA_COUNT, TD_ONLY(td_isa_best() + 1) - 1};
}

td_status td_isa_find(const char *name, td_isa *isa, td_error *error) {
    td_isa_choices choices = ladder();
    int found = 0;
    TD_TRY(find_among(&choices, name, &found, error));
    *isa = (td_isa)found;
    return TD_OK;
}

td_status td_isa_read_variable(const char *variable, const td_isa_choices *choices, int *choice,
                               td_error *error) {
    const char *name = getenv(variable);
    if (!name || *skip_spaces(name) == '\0')
        return TD_OK;
    td_status status = find_among(choices, name, choice, error);
    if (status != TD_OK)
        td_error_prepend(error, "%s: ", variable);
    return status;
}

static td_status read_override(td_isa *isa, td_error *error) {
    td_isa_choices choices = ladder();
    int choice = (int)td_isa_best();
    td_status status = td_isa_read_variable(OVERRIDE, &choices, &choice, error);
    *isa = (td_isa)choice;
    return status;
}

__attribute__((constructor)) static void choose(void) {
    td_error reported_later;
    (void)read_override(&chosen, &reported_later);
}

td_status td_isa_check_override(td_error *error) {
    td_isa isa;
    return read_override(&isa, error);
}

td_isa td_isa_chosen(void) {
    return chosen;
}

td_isa td_job_isa(const td_job *job) {
    return job && job->group ? (td_isa)job->group->isa : chosen;
}
