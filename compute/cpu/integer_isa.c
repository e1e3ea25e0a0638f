#include "compute/cpu/integer_isa.h"

#include <pthread.h>

#if defined(__x86_64__)
#include <asm/prctl.h>
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#define OVERRIDE "TENSORD_INTEGER_ISA"
#define NAME_OF(isa, ...) #isa,

static const char *const names[] = {TD_INTEGER_ISAS(NAME_OF, )};
static td_set available = TD_ONLY(TD_INTEGER_PORTABLE);
static td_integer_isa chosen;

#if defined(__x86_64__)
/* Bits of CPUID's leaf 7, by subleaf and register. */
#define AVX512_VNNI_IN_0_ECX (1U << 11)
#define AMX_IN_0_EDX (1U << 22 | 1U << 24 | 1U << 25) /* bfloat16, tiles and int8 */
#define AVX_VNNI_IN_1_EAX (1U << 4)
#define TILE_DATA_STATE 18 /* Linux saves AMX's registers only for a process that asks it to */

static td_set usable_beside(td_isa floats) {
    td_set found = TD_ONLY(TD_INTEGER_PORTABLE);
    if (floats < TD_ISA_AVX2)
        return found;
    found |= TD_ONLY(TD_INTEGER_AVX2);
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & AVX_VNNI_IN_1_EAX))
        found |= TD_ONLY(TD_INTEGER_AVX_VNNI);
    __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
    if (floats < TD_ISA_AVX512 || !__builtin_cpu_supports("avx512bw") ||
        !(ecx & AVX512_VNNI_IN_0_ECX))
        return found;
    found |= TD_ONLY(TD_INTEGER_AVX512_VNNI);
    if ((edx & AMX_IN_0_EDX) == AMX_IN_0_EDX &&
        syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, TILE_DATA_STATE) == 0)
        found |= TD_ONLY(TD_INTEGER_AMX);
    return found;
}
#else
static td_set usable_beside(td_isa floats) {
    (void)floats;
#if defined(__aarch64__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
        return TD_ONLY(TD_INTEGER_PORTABLE) | TD_ONLY(TD_INTEGER_DOTPROD);
#endif
    return TD_ONLY(TD_INTEGER_PORTABLE);
}
#endif

static td_status read_override(int *isa, td_error *error) {
    td_isa_choices choices = {names, TD_INTEGER_ISA_COUNT, available};
    return td_isa_read_variable(OVERRIDE, &choices, isa, error);
}

static void choose(void) {
    available = usable_beside(td_isa_best());
    td_set candidates = usable_beside(td_isa_chosen());
    int best = TD_INTEGER_ISA_COUNT - 1;
    while (!(candidates & TD_ONLY(best)))
        best--;
    td_error reported_later;
    (void)read_override(&best, &reported_later);
    chosen = (td_integer_isa)best;
}

td_integer_isa td_integer_isa_chosen(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose);
    return chosen;
}

const char *td_integer_isa_name(td_integer_isa isa) {
    return names[isa];
}

td_status td_integer_isa_check_override(td_error *error) {
    int isa = (int)td_integer_isa_chosen();
    return read_override(&isa, error);
}
