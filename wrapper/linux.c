/* All that the wrapper does beyond POSIX. */
#include "wrapper.h"

#include <sys/resource.h>

#ifdef __linux__
#include <sys/prctl.h>

const char descriptor_folder[] = "/proc/self/fd";
#else
const char descriptor_folder[] = "/dev/fd";
#endif

void forbid_core(void)
{
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
#ifdef __linux__
    prctl(PR_SET_DUMPABLE, 0, 0, 0, 0); /* a piped core_pattern ignores the limit */
#endif
}
