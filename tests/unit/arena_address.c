/* Lets Criterion run under ThreadSanitizer.
 *
 * Criterion maps the memory that it shares with each test at FIRST_PLACE plus rand_r() steps, and
 * nearly all of those places are the sanitizer's own. This rand_r picks among the others. */
#include <stdint.h>
#include <stdlib.h>

#define FIRST_PLACE UINT64_C(0x200000000000)
#define STEP_BYTES (1 << 24)

/* Left to the model by the sanitizer on x86-64, and well above its code and heap. */
#define FREE_PLACE UINT64_C(0x560000000000)
#define FREE_STEPS 4096

int rand_r(unsigned *seed) {
    return (int)(((FREE_PLACE - FIRST_PLACE) / STEP_BYTES) + (++*seed % FREE_STEPS));
}
