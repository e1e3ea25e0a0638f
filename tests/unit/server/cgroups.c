/* The files are as the kernel's documentation of control groups gives them. */
#include "server/host/cgroups.h"
#include "tests/unit/server/harness.h"

#include <criterion/criterion.h>
#include <math.h>
#include <sys/stat.h>

typedef struct {
    const char *path, *text;
} file;

static td_allowance allowance_with(const file *files) {
    td_scratch_folder root = td_scratch_folder_create();
    for (; files->path; files++) {
        char path[256];
        snprintf(path, sizeof path, "%s/%s", root.path, files->path);
        for (char *slash = path + strlen(root.path); (slash = strchr(slash + 1, '/'));
             *slash = '/') {
            *slash = '\0';
            mkdir(path, S_IRWXU);
        }
        FILE *stream = fopen(path, "w");
        cr_assert_not_null(stream);
        fputs(files->text, stream);
        fclose(stream);
    }
    td_allowance allowance = td_cgroup_allowance(root.path);
    td_scratch_folder_remove(&root);
    return allowance;
}

Test(cgroups, a_service_is_held_to_the_tightest_limits_above_it) {
    td_allowance found =
        allowance_with((file[]){{"proc/self/cgroup", "0::/slice/service\n"},
                                {"sys/fs/cgroup/slice/service/cpu.max", "max 100000\n"},
                                {"sys/fs/cgroup/slice/service/memory.max", "4096\n"},
                                {"sys/fs/cgroup/slice/cpu.max", "250000 100000\n"},
                                {"sys/fs/cgroup/slice/memory.max", "8192\n"},
                                {0}});
    cr_assert(found.cores == 2.5 && found.bytes == 4096);
}

Test(cgroups, a_container_of_version_1_finds_its_limits_at_the_mounts) {
    td_allowance found = allowance_with(
        (file[]){{"proc/self/cgroup", "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n"},
                 {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "50000\n"},
                 {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
                 {"sys/fs/cgroup/memory/memory.limit_in_bytes", "1024\n"},
                 {0}});
    cr_assert(found.cores == 0.5 && found.bytes == 1024);
}

Test(cgroups, a_host_without_limits_has_none) {
    td_allowance found =
        allowance_with((file[]){{"proc/self/cgroup", "1:cpu:/\n0::/\n"},
                                {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"},
                                {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"},
                                {"sys/fs/cgroup/memory.max", "max\n"},
                                {0}});
    cr_assert(isinf(found.cores) && isinf(found.bytes));
}
