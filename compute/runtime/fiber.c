/* A fiber is a mapping for a stack, with a guard below it, and two saved contexts: its own, and
 * that of the thread that resumed it. Resuming and suspending swap the two. */
#include "compute/runtime/fiber.h"

#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

/* Only the pages that a job touches are ever backed by memory. */
#define STACK_BYTES ((size_t)4 << 20)
#define GUARD_BYTES ((size_t)256 << 10)
#define CALL_BYTES ((size_t)8 << 10) /* enough for the frames of a call to madvise */

/* Each sanitizer keeps state per stack, and must hear of every switch. */
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#define ASAN(call) call
#else
#define ASAN(call) (void)0
#endif
#if defined(__SANITIZE_THREAD__) || __has_feature(thread_sanitizer)
#include <sanitizer/tsan_interface.h>
#define TSAN(call) call
#else
#define TSAN(call) (void)0
#endif

typedef struct {
    ucontext_t registers;
    const void *stack;
    size_t stack_bytes;
    void *asan, *tsan;
} context;

struct td_fiber {
    context own, caller;
    char *mapping;
    void (*body)(td_fiber *fiber);
    void *argument;
};

/* makecontext passes only ints, so a fiber that starts finds itself here. */
static _Thread_local td_fiber *resuming;

static void switch_context(context *from, context *to) {
    ASAN(__sanitizer_start_switch_fiber(&from->asan, to->stack, to->stack_bytes));
    TSAN(__tsan_switch_to_fiber(to->tsan, 0));
    swapcontext(&from->registers, &to->registers);
    ASAN(__sanitizer_finish_switch_fiber(from->asan, &to->stack, &to->stack_bytes));
}

static void start(void) {
    td_fiber *fiber = resuming;
    ASAN(__sanitizer_finish_switch_fiber(NULL, &fiber->caller.stack, &fiber->caller.stack_bytes));
    fiber->body(fiber);
}

static void prepare(ucontext_t *registers, void *stack) {
    getcontext(registers);
    registers->uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES};
    makecontext(registers, start, 0);
    /* Else AddressSanitizer wipes its whole record of the stack at each switch. */
    registers->uc_stack = (stack_t){0};
}

td_fiber *td_fiber_create(void (*body)(td_fiber *fiber)) {
    char *mapping = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED)
        return NULL;
    td_fiber *fiber = calloc(1, sizeof *fiber);
    if (!fiber || mprotect(mapping, GUARD_BYTES, PROT_NONE) != 0) {
        munmap(mapping, GUARD_BYTES + STACK_BYTES);
        free(fiber);
        return NULL;
    }
    madvise(mapping, GUARD_BYTES + STACK_BYTES, MADV_NOHUGEPAGE);
    fiber->mapping = mapping;
    fiber->body = body;
    fiber->own.stack = mapping + GUARD_BYTES;
    fiber->own.stack_bytes = STACK_BYTES;
    TSAN(fiber->own.tsan = __tsan_create_fiber(0));
    prepare(&fiber->own.registers, mapping + GUARD_BYTES);
    return fiber;
}

void td_fiber_destroy(td_fiber *fiber) {
    if (!fiber)
        return;
    TSAN(__tsan_destroy_fiber(fiber->own.tsan));
    ASAN_UNPOISON_MEMORY_REGION(fiber->own.stack, STACK_BYTES);
    munmap(fiber->mapping, GUARD_BYTES + STACK_BYTES);
    free(fiber);
}

void td_fiber_resume(td_fiber *fiber, void *argument) {
    fiber->argument = argument;
    resuming = fiber;
    TSAN(fiber->caller.tsan = __tsan_get_current_fiber());
    switch_context(&fiber->caller, &fiber->own);
}

void td_fiber_suspend(td_fiber *fiber) {
    switch_context(&fiber->own, &fiber->caller);
}

size_t td_fiber_shrink(td_fiber *fiber) {
    char *bottom = fiber->mapping + GUARD_BYTES;
    size_t unused = (size_t)((char *)__builtin_frame_address(0) - bottom);
    unused -= TD_MIN(unused, CALL_BYTES);
    unused -= unused % (size_t)getpagesize();
    madvise(bottom, unused, MADV_DONTNEED);
    return sizeof *fiber + STACK_BYTES - unused;
}

void *td_fiber_argument(const td_fiber *fiber) {
    return fiber->argument;
}
