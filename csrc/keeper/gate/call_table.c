/* The system calls that a job can stop at. Both the filter and the dispatch are made from it. */
#include "../debug/debug.h"
#include "../files/files.h"
#include "../files/pids.h"
#include "../network/network.h"
#include "gate.h"

#include <sched.h>
#include <sys/prctl.h>

/* The keeper could not read the paths of a process that is not dumpable, which could then change no
 * file. The wrapper changes none, and must leave no core dump. */
static void keep_readable(struct call *call)
{
    if (call->arguments[0] == PR_SET_DUMPABLE && call->arguments[1] == 0 &&
        !inspect_is_running(call->pid, divert_wrapper))
        call_fail(call, 0);
    else
        call_resume(call);
}

static void note_umask(struct call *call)
{
    tracee_sets_umask(tracee_find(call->pid), true);
    call_resume(call);
}

/* The numbers are those of x86-64, i386, aarch64 and arm. */
const struct call_kind call_table[] = {
    {CALLS_CONNECT, {42, 362, 203, 283}, .handle = connect_stop, .socketcall = 3},
    {CALLS_UNIX, {42, 362, 203, 283}, .handle = connect_stop, .socketcall = 3},
    {CALLS_PEER, {52, 368, 205, 287}, .handle = network_peer, .socketcall = 7},
    {CALLS_LISTEN, {50, 363, 201, 284}, .handle = network_listen, .socketcall = 4},
    {CALLS_SANDBOX, {NO_CALL, NO_CALL, NO_CALL, NO_CALL}, network_unpack_socket, .socketcall = 1},
    {CALLS_SANDBOX, {49, 361, 200, 282}, .handle = network_bind, .socketcall = 2},
    {CALLS_SANDBOX, {62, 37, 129, 37}, .handle = pids_stop_kill},
    {CALLS_SANDBOX, {434, 434, 434, 434}, .handle = pids_stop_pidfd},

    {CALLS_FILES, {257, 295, 56, 322}, files_stop, 2, OPEN_WRITING, .detail = FORM_OPENAT},
    {CALLS_FILES, {2, 5, NO_CALL, 5}, files_stop, 1, OPEN_WRITING, .detail = FORM_OPEN},
    {CALLS_FILES, {437, 437, 437, 437}, files_stop, .detail = FORM_OPENAT2},
    {CALLS_FILES, {85, 8, NO_CALL, 8}, files_stop, .detail = FORM_CREAT},
    {CALLS_FILES, {76, 92, 45, 92}, files_stop, .detail = FORM_TRUNCATE},
    {CALLS_FILES, {NO_CALL, 193, NO_CALL, 193}, files_stop, .detail = FORM_TRUNCATE}, /* truncate64 */
    {CALLS_FILES, {87, 10, NO_CALL, 10}, files_stop, .detail = FORM_UNLINK},
    {CALLS_FILES, {263, 301, 35, 328}, files_stop, .detail = FORM_UNLINKAT},
    {CALLS_FILES, {84, 40, NO_CALL, 40}, files_stop, .detail = FORM_RMDIR},
    {CALLS_FILES, {82, 38, NO_CALL, 38}, files_stop, .detail = FORM_RENAME},
    {CALLS_FILES, {264, 302, 38, 329}, files_stop, .detail = FORM_RENAMEAT},
    {CALLS_FILES, {316, 353, 276, 382}, files_stop, .detail = FORM_RENAMEAT2},
    {CALLS_FILES, {86, 9, NO_CALL, 9}, files_stop, .detail = FORM_LINK},
    {CALLS_FILES, {265, 303, 37, 330}, files_stop, .detail = FORM_LINKAT},
    {CALLS_FILES, {88, 83, NO_CALL, 83}, files_stop, .detail = FORM_SYMLINK},
    {CALLS_FILES, {266, 304, 36, 331}, files_stop, .detail = FORM_SYMLINKAT},
    {CALLS_FILES, {83, 39, NO_CALL, 39}, files_stop, .detail = FORM_MKDIR},
    {CALLS_FILES, {258, 296, 34, 323}, files_stop, .detail = FORM_MKDIRAT},
    {CALLS_FILES, {133, 14, NO_CALL, 14}, files_stop, .detail = FORM_MKNOD},
    {CALLS_FILES, {259, 297, 33, 324}, files_stop, .detail = FORM_MKNODAT},
    {CALLS_FILES, {90, 15, NO_CALL, 15}, files_stop, .detail = FORM_CHMOD},
    {CALLS_FILES, {91, 94, 52, 94}, files_stop, .detail = FORM_FCHMOD},
    {CALLS_FILES, {268, 306, 53, 333}, files_stop, .detail = FORM_FCHMODAT},
    {CALLS_FILES, {452, 452, 452, 452}, files_stop, .detail = FORM_FCHMODAT2},
    {CALLS_FILES, {425, 425, 425, 425}, .handle = files_refuse}, /* io_uring_setup */
    {CALLS_MADE, {157, 172, 167, 172}, .handle = keep_readable, .detail = KEEPS_READABLE}, /* prctl */
    {CALLS_MADE, {95, 60, 166, 60}, .handle = note_umask, .detail = NOTIFIES},
    {CALLS_MADE, {446, 446, 446, 446}, .handle = deputy_learn_rules}, /* landlock_restrict_self */

    {CALLS_SANDBOX, {92, 182, NO_CALL, 182}, setters_stop, .detail = SET_OWNER}, /* chown */
    {CALLS_SANDBOX, {NO_CALL, 212, NO_CALL, 212}, setters_stop, .detail = SET_OWNER}, /* chown32 */
    {CALLS_SANDBOX, {94, 16, NO_CALL, 16}, setters_stop, .detail = SET_OWNER_LINK}, /* lchown */
    {CALLS_SANDBOX, {NO_CALL, 198, NO_CALL, 198}, setters_stop, .detail = SET_OWNER_LINK}, /* lchown32 */
    {CALLS_SANDBOX, {93, 95, 55, 95}, setters_stop, .detail = SET_OWNER_DESCRIPTOR}, /* fchown */
    {CALLS_SANDBOX, {NO_CALL, 207, NO_CALL, 207}, setters_stop, .detail = SET_OWNER_DESCRIPTOR}, /* fchown32 */
    {CALLS_SANDBOX, {260, 298, 54, 325}, setters_stop, .detail = SET_OWNER_AT}, /* fchownat */
    {CALLS_SANDBOX, {132, 30, NO_CALL, NO_CALL}, setters_stop, .detail = SET_TIMES}, /* utime */
    {CALLS_SANDBOX, {235, 271, NO_CALL, 269}, setters_stop, .detail = SET_TIMES}, /* utimes */
    {CALLS_SANDBOX, {261, 299, NO_CALL, 326}, setters_stop, .detail = SET_TIMES_IN}, /* futimesat */
    {CALLS_SANDBOX, {280, 320, 88, 348}, setters_stop, .detail = SET_TIMES_AT}, /* utimensat */
    {CALLS_SANDBOX, {NO_CALL, 412, NO_CALL, 412}, setters_stop, .detail = SET_TIMES_AT}, /* utimensat_time64 */
    {CALLS_SANDBOX, {188, 226, 5, 226}, setters_stop, .detail = SET_PATH}, /* setxattr */
    {CALLS_SANDBOX, {189, 227, 6, 227}, setters_stop, .detail = SET_LINK}, /* lsetxattr */
    {CALLS_SANDBOX, {190, 228, 7, 228}, setters_stop, .detail = SET_DESCRIPTOR}, /* fsetxattr */
    {CALLS_SANDBOX, {463, 463, 463, 463}, setters_stop, .detail = SET_EXTENDED_AT}, /* setxattrat */
    {CALLS_SANDBOX, {197, 235, 14, 235}, setters_stop, .detail = SET_PATH}, /* removexattr */
    {CALLS_SANDBOX, {198, 236, 15, 236}, setters_stop, .detail = SET_LINK}, /* lremovexattr */
    {CALLS_SANDBOX, {199, 237, 16, 237}, setters_stop, .detail = SET_DESCRIPTOR}, /* fremovexattr */
    {CALLS_SANDBOX, {466, 466, 466, 466}, setters_stop, .detail = SET_EXTENDED_AT}, /* removexattrat */
    {CALLS_SANDBOX, {115, 205, 158, 205}, .handle = ids_stop_getgroups},
    {CALLS_SANDBOX, {272, 310, 97, 337}, ids_stop_namespace, .bits = CLONE_NEWUSER}, /* unshare */
    {CALLS_SANDBOX, {56, 120, 220, 120}, ids_stop_namespace, .bits = CLONE_NEWUSER}, /* clone */

    {CALLS_PTRACE, {101, 26, 117, 26}, .handle = requests_stop},
    {CALLS_WAITS, {61, 114, 260, 114}, waits_stop, .detail = WAIT_4},
    {CALLS_WAITS, {NO_CALL, 7, NO_CALL, NO_CALL}, waits_stop, .detail = WAIT_PID},
    {CALLS_WAITS, {247, NO_CALL, 95, NO_CALL}, waits_stop, .detail = WAIT_ID},

    {CALLS_STEPPED, {2, 5, NO_CALL, 5}, files_stop, .detail = FORM_READ}, /* open */
    {CALLS_STEPPED, {257, 295, 56, 322}, files_stop, .detail = FORM_READAT}, /* openat */
    {CALLS_STEPPED, {4, 106, NO_CALL, 106}, files_stop, .detail = FORM_LOOK}, /* stat */
    {CALLS_STEPPED, {6, 107, NO_CALL, 107}, files_stop, .detail = FORM_LOOK}, /* lstat */
    {CALLS_STEPPED, {NO_CALL, 195, NO_CALL, 195}, files_stop, .detail = FORM_LOOK}, /* stat64 */
    {CALLS_STEPPED, {NO_CALL, 196, NO_CALL, 196}, files_stop, .detail = FORM_LOOK}, /* lstat64 */
    {CALLS_STEPPED, {21, 33, NO_CALL, 33}, files_stop, .detail = FORM_LOOK}, /* access */
    {CALLS_STEPPED, {89, 85, NO_CALL, 85}, files_stop, .detail = FORM_LOOK}, /* readlink */
    {CALLS_STEPPED, {262, NO_CALL, 79, NO_CALL}, files_stop, .detail = FORM_LOOKAT}, /* newfstatat */
    {CALLS_STEPPED, {NO_CALL, 300, NO_CALL, 327}, files_stop, .detail = FORM_LOOKAT}, /* fstatat64 */
    {CALLS_STEPPED, {332, 383, 291, 397}, files_stop, .detail = FORM_LOOKAT}, /* statx */
    {CALLS_STEPPED, {269, 307, 48, 334}, files_stop, .detail = FORM_LOOKAT}, /* faccessat */
    {CALLS_STEPPED, {439, 439, 439, 439}, files_stop, .detail = FORM_LOOKAT}, /* faccessat2 */
    {CALLS_STEPPED, {267, 305, 78, 332}, files_stop, .detail = FORM_LOOKAT}, /* readlinkat */
    {CALLS_STEPPED, {59, 11, 221, 11}, files_stop, .detail = FORM_EXEC}, /* execve */
    {CALLS_STEPPED, {322, 358, 281, 387}, files_stop, .detail = FORM_EXEC}, /* execveat */
    {CALLS_STEPPED, {231, 252, 94, 248}, files_stop, .detail = FORM_EXIT}, /* exit_group */
};
const size_t call_table_size = sizeof call_table / sizeof *call_table;
