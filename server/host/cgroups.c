#include "server/host/cgroups.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The positive number at a position of a file's first line; NAN for "max", -1 or no such file. */
static double read_number(const char *folder, const char *name, int position) {
    char path[PATH_MAX], line[64] = "", *rest = line;
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= PATH_MAX)
        return NAN;
    FILE *file = fopen(path, "re");
    if (!file)
        return NAN;
    double number = 0;
    if (fgets(line, sizeof line, file))
        for (int i = 0; i <= position; i++)
            number = strtod(rest, &rest);
    fclose(file);
    return number > 0 ? number : NAN;
}

/* A limit that is not set reads as NAN, which fmin ignores. */
static void tighten(td_allowance *allowance, const char *folder) {
    double cores = read_number(folder, "cpu.max", 0) / read_number(folder, "cpu.max", 1);
    double cores_in_version_1 =
        read_number(folder, "cpu.cfs_quota_us", 0) / read_number(folder, "cpu.cfs_period_us", 0);
    double bytes =
        fmin(read_number(folder, "memory.max", 0), read_number(folder, "memory.limit_in_bytes", 0));
    allowance->cores = fmin(allowance->cores, fmin(cores, cores_in_version_1));
    allowance->bytes = fmin(allowance->bytes, bytes);
}

/* A line is ID:CONTROLLERS:PATH. In a container the path may lie above what is mounted, and then
 * only the root of the mount has files. */
static void walk_up(td_allowance *allowance, const char *root, char *line) {
    char folder[PATH_MAX];
    strsep(&line, ":");
    const char *controllers = strsep(&line, ":");
    if (!line)
        return;
    line[strcspn(line, "\n")] = '\0';
    for (char *slash = line + strlen(line); slash; slash = strrchr(line, '/')) {
        *slash = '\0';
        snprintf(folder, sizeof folder, "%s/sys/fs/cgroup/%s%s", root, controllers, line);
        tighten(allowance, folder);
    }
}

td_allowance td_cgroup_allowance(const char *root) {
    td_allowance allowance = {INFINITY, INFINITY};
    char path[PATH_MAX], line[PATH_MAX / 2];
    snprintf(path, sizeof path, "%s/proc/self/cgroup", root);
    FILE *groups = fopen(path, "re");
    if (!groups)
        return allowance;
    while (fgets(line, sizeof line, groups))
        walk_up(&allowance, root, line);
    fclose(groups);
    return allowance;
}
