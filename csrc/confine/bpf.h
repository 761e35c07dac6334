/* Writing a seccomp filter as a list of rules. The first rule that answers a call wins. */
#pragma once

#include <linux/audit.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdint.h>

#if defined __x86_64__
#define ARCH AUDIT_ARCH_X86_64
#elif defined __aarch64__
#define ARCH AUDIT_ARCH_AARCH64
#elif defined __riscv && __riscv_xlen == 64
#define ARCH AUDIT_ARCH_RISCV64
#endif

/* io_uring makes system calls that no filter sees. Its three have one number on every processor. */
#define IO_URING_CALLS 425, 426, 427

#define ALL UINT32_MAX
#define ALLOW SECCOMP_RET_ALLOW
#define ERROR(number) (SECCOMP_RET_ERRNO | (number))
#define LIST(...) \
    (const uint32_t[]){__VA_ARGS__}, sizeof (const uint32_t[]){__VA_ARGS__} / sizeof(uint32_t)

/* The low half of an argument, which is all that the kernel reads of those that are tested. */
struct test {
    uint32_t argument, mask, value;
};

/* Rules go between these two, and hold for one system call ABI. What none answers is allowed. */
void abi_begin(uint32_t audit_arch);
void abi_end(void);
/* Answer `call` with `action` if every test holds. */
void rule(uint32_t call, uint32_t action, const struct test *tests, size_t count);
void when(uint32_t call, uint32_t argument, uint32_t mask, uint32_t value, uint32_t action);
void refuse(int error, const uint32_t *calls, size_t count);
/* An ABI that has no rules would get past them all, so a call in it kills the process. */
void install(void);
