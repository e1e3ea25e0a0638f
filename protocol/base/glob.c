#include "protocol/base/glob.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

bool td_glob_matches(const char *glob, const char *name) {
    char ending[sizeof "*." + TD_LONGEST_GLOB];
    if (strnlen(name, TD_LONGEST_GLOB + 1) > TD_LONGEST_GLOB ||
        snprintf(ending, sizeof ending, "*.%s", glob) >= (int)sizeof ending)
        return false;
    return fnmatch(glob, name, FNM_NOESCAPE) == 0 || fnmatch(ending, name, FNM_NOESCAPE) == 0;
}
