#include "protocol/base/glob.h"

#include <fnmatch.h>
#include <stdio.h>

bool td_glob_matches(const char *glob, const char *name) {
    char ending[sizeof "*." + TD_LONGEST_GLOB];
    if (snprintf(ending, sizeof ending, "*.%s", glob) >= (int)sizeof ending)
        return false;
    return fnmatch(glob, name, FNM_NOESCAPE) == 0 || fnmatch(ending, name, FNM_NOESCAPE) == 0;
}
