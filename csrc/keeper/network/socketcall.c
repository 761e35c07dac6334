/* A 32-bit x86 program makes its sockets with socketcall, whose arguments no filter can read. So
 * that becomes a plain call of socket. The kernel runs the filters again on what a tracer has
 * changed, and the sandbox's own filter then judges the family. */
#include "network.h"

#include <errno.h>

#define I386_SOCKET 359

static void on_made(struct call *call, int64_t result)
{
    (void)result;
    call_resume(call);
}

void network_unpack_socket(struct call *call)
{
    struct syscall_info registers;
    bool done = call_stopped_at(call->pid, &registers) != NULL;
    call->packed = 0;
    for (unsigned i = 0; done && i < 3; i++) {
        done = call_set_argument(call, i, call->arguments[i]);
        call->arguments[i] = registers.arguments[i]; /* what is put back afterwards */
    }
    if (done && arch_set_number(call, I386_SOCKET) == 0)
        call_follow(call, on_made);
    else
        call_fail(call, ENOSYS);
}
