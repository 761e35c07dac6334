/* The system calls that a job can stop at. Both the filter and the dispatch are made from it. */
#include "calls.h"

/* The numbers are those of x86-64, i386, aarch64 and arm. */
const struct call_kind call_table[] = {
    {CALLS_CONNECT, {42, 362, 203, 283}, .handle = call_resume, .socketcall = 3},
};
const size_t call_table_size = sizeof call_table / sizeof *call_table;
