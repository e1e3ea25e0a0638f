/* The instruction sets that the files of compute/cpu/vector are compiled for, and the choice among
 * them. Such a file exports one constant table of routines:
 *
 *     TD_DECLARE_ROUTINES(td_copy_routines, td_copy);       in its header
 *     const td_copy_routines TD_VARIANT(td_copy) = {...};   in the file
 *     td_copy(td_job_isa(job))->rows(...);                  in a kernel
 */
#pragma once

#include "compute/runtime/job.h"
#include "protocol/dtype.h"

/* Slowest first; every host has the first. compute/cpu/vector/CMakeLists.txt has their flags. */
#if defined(__x86_64__)
#define TD_ISAS(X, ...) X(baseline, __VA_ARGS__) X(avx2, __VA_ARGS__) X(avx512, __VA_ARGS__)
typedef enum { TD_ISA_BASELINE, TD_ISA_AVX2, TD_ISA_AVX512, TD_ISA_COUNT } td_isa;
#elif defined(__aarch64__)
#define TD_ISAS(X, ...) X(neon, __VA_ARGS__)
typedef enum { TD_ISA_NEON, TD_ISA_COUNT } td_isa;
#else
#define TD_ISAS(X, ...) X(baseline, __VA_ARGS__)
typedef enum { TD_ISA_BASELINE, TD_ISA_COUNT } td_isa;
#endif

/* No variant has more floats in a vector. */
#define TD_MAX_LANES 16

const char *td_isa_name(td_isa isa);

/* The host runs this one and all before it. */
td_isa td_isa_best(void);

/* Finds an instruction set by name, in any case. It fails, listing what the host has, if the name
 * is unknown or the host cannot run it. */
TD_MUST_USE td_status td_isa_find(const char *name, td_isa *isa, td_error *error);

/* The process's choice, made as it starts: the one that TENSORD_ISA names, or else the best. */
td_isa td_isa_chosen(void);

/* Fails if TENSORD_ISA was passed over, because td_isa_find refuses it. */
TD_MUST_USE td_status td_isa_check_override(td_error *error);

/* The one that a job's kernels use. The members of a group all use the best that they share, so
 * that their results have the same bits. A kernel therefore asks in each run. */
td_isa td_job_isa(const td_job *job);

/* A family of instruction sets, for td_isa_read_variable. */
typedef struct {
    const char *const *names;
    int count;
    td_set available;
} td_isa_choices;

/* Sets `*choice` to the one that an environment variable names, unless that is unset or blank. It
 * fails as td_isa_find does. */
TD_MUST_USE td_status td_isa_read_variable(const char *variable, const td_isa_choices *choices,
                                           int *choice, td_error *error);

#define TD_ISA_EXTERN(isa, type, name) extern const type name##_##isa;
#define TD_ISA_ADDRESS(isa, type, name) &name##_##isa,

/* Defines `const type *name(td_isa isa)`. */
#define TD_DECLARE_ROUTINES(type, name)                                                            \
    TD_ISAS(TD_ISA_EXTERN, type, name)                                                             \
    static inline const type *name(td_isa isa) {                                                   \
        static const type *const variants[] = {TD_ISAS(TD_ISA_ADDRESS, type, name)};               \
        return variants[isa];                                                                      \
    }                                                                                              \
    _Static_assert(TD_ISA_COUNT > 0, "takes the caller's semicolon")

/* The name of a symbol in the variant being compiled. */
#define TD_VARIANT(name) TD_ISA_EXPAND(name, TD_ISA)
#define TD_ISA_EXPAND(name, isa) TD_ISA_JOIN(name, isa)
#define TD_ISA_JOIN(name, isa) name##_##isa
