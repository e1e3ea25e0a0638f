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

td_status td_isa_find(const char *name, td_isa *isa, td_error *error) {
    td_isa best = td_isa_best();
    td_isa found = 0;
    while (found < TD_ISA_COUNT && !spells(name, names[found]))
        found++;
    if (found <= best) {
        *isa = found;
        return TD_OK;
    }
    bool known = found < TD_ISA_COUNT;
    td_error_set(error, "the instruction set \"%.64s\" is %s; this host has", name,
                 known ? "not available" : "unknown");
    for (td_isa other = 0; other <= best; other++)
        td_error_append(error, "%s %s", other ? "," : "", names[other]);
    return known ? TD_UNSUPPORTED : TD_INVALID_ARGUMENT;
}

static td_status read_override(td_isa *isa, td_error *error) {
    const char *name = getenv(OVERRIDE);
    *isa = td_isa_best();
    if (!name || *skip_spaces(name) == '\0')
        return TD_OK;
    td_status status = td_isa_find(name, isa, error);
    if (status != TD_OK)
        td_error_prepend(error, OVERRIDE ": ");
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
