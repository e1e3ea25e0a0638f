/* The instruction sets that the files of compute/cpu/integer are compiled for, and the choice among
 * them. Such a file exports a table of routines, as those of compute/cpu/vector do (see isa.h):
 *
 *     TD_DECLARE_INTEGER_ROUTINES(td_sum_routines, td_sum);   in its header
 *     const td_sum_routines TD_VARIANT(td_sum) = {...};       in the file
 *     td_sum(td_integer_isa_chosen())->rows(...);             in a kernel
 *
 * These sets are no ladder: a host may have AVX-512 VNNI without AVX-VNNI, or the reverse. All of
 * them give the same sums, so the members of a group need not agree on one. Any thread. */
#pragma once

#include "compute/cpu/isa.h"

/* Slowest first; every host has the first. compute/cpu/integer/CMakeLists.txt has their flags. */
#if defined(__x86_64__)
#define TD_INTEGER_ISAS(X, ...)                                                                    \
    X(portable, __VA_ARGS__)                                                                       \
    X(avx2, __VA_ARGS__) X(avx_vnni, __VA_ARGS__) X(avx512_vnni, __VA_ARGS__) X(amx, __VA_ARGS__)
typedef enum {
    TD_INTEGER_PORTABLE,
    TD_INTEGER_AVX2,
    TD_INTEGER_AVX_VNNI,
    TD_INTEGER_AVX512_VNNI,
    TD_INTEGER_AMX,
    TD_INTEGER_ISA_COUNT
} td_integer_isa;
#elif defined(__aarch64__)
#define TD_INTEGER_ISAS(X, ...) X(portable, __VA_ARGS__) X(dotprod, __VA_ARGS__)
typedef enum { TD_INTEGER_PORTABLE, TD_INTEGER_DOTPROD, TD_INTEGER_ISA_COUNT } td_integer_isa;
#else
#define TD_INTEGER_ISAS(X, ...) X(portable, __VA_ARGS__)
typedef enum { TD_INTEGER_PORTABLE, TD_INTEGER_ISA_COUNT } td_integer_isa;
#endif

const char *td_integer_isa_name(td_integer_isa isa);

/* The process's choice, made as it starts: the one that TENSORD_INTEGER_ISA names, or else the best
 * whose vectors are no wider than those of td_isa_chosen. */
td_integer_isa td_integer_isa_chosen(void);

/* Fails, listing what the host has, if TENSORD_INTEGER_ISA is unknown or not available. */
TD_MUST_USE td_status td_integer_isa_check_override(td_error *error);

/* Defines `const type *name(td_integer_isa isa)`. */
#define TD_DECLARE_INTEGER_ROUTINES(type, name)                                                    \
    TD_INTEGER_ISAS(TD_ISA_EXTERN, type, name)                                                     \
    static inline const type *name(td_integer_isa isa) {                                           \
        static const type *const variants[] = {TD_INTEGER_ISAS(TD_ISA_ADDRESS, type, name)};       \
        return variants[isa];                                                                      \
    }                                                                                              \
    _Static_assert(TD_INTEGER_ISA_COUNT > 0, "takes the caller's semicolon")
