/* Reading a process that is stopped at its exec event. The kernel has copied its arguments, it has
 * one thread, and none of its instructions has run. */
#include "tracee.h"

#include <elf.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MOST_SHEBANG_WORDS 10 /* Linux nests five interpreters, each with one argument */

static const char *entry(pid_t pid, const char *name)
{
    static char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return path;
}

/* The whole of a /proc file with a NUL after it, valid until the next call. NULL on failure. */
static char *read_entry(pid_t pid, const char *name, size_t *size)
{
    static char *buffer;
    static size_t room;
    int fd = openat(proc_folder(pid), name, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    ssize_t got;
    *size = 0;
    do {
        if (*size + 1 >= room)
            buffer = job_allocate(buffer, room = room ? room * 4 : 16384);
        got = read(fd, buffer + *size, room - 1 - *size);
        *size += got > 0 ? (size_t)got : 0;
    } while (got > 0);
    close(fd);
    buffer[*size] = '\0';
    return got < 0 ? NULL : buffer;
}

static bool read_link(int folder, const char *link, char *target)
{
    ssize_t size = readlinkat(folder, link, target, PATH_MAX - 1);
    target[size > 0 ? size : 0] = '\0';
    return size > 0;
}

/* Read the working directory, which is empty if it was deleted. The kernel appends " (deleted)" to
 * such a name, but an existing directory's name can end that way too. */
static void read_directory(pid_t pid, char *directory)
{
    struct stat status;
    if (read_link(proc_folder(pid), "cwd", directory) && strstr(directory, " (deleted)") != NULL &&
        stat(entry(pid, "cwd"), &status) == 0 && status.st_nlink == 0)
        directory[0] = '\0';
}

static uintptr_t find_execfn(pid_t pid)
{
    size_t size;
    const void *auxv = read_entry(pid, "auxv", &size);
    if (auxv == NULL || size < sizeof(Elf64_auxv_t))
        return 0;
    const Elf64_auxv_t *wide = auxv;
    const Elf32_auxv_t *narrow = auxv;
    /* Read as 64 bits, a 32-bit process's first type has that entry's value in its top half. */
    bool is_narrow = wide->a_type > UINT32_MAX;
    for (size_t i = 0; i < size / (is_narrow ? sizeof *narrow : sizeof *wide); i++)
        if ((is_narrow ? narrow[i].a_type : wide[i].a_type) == AT_EXECFN)
            return is_narrow ? narrow[i].a_un.a_val : (uintptr_t)wide[i].a_un.a_val;
    return 0;
}

/* The path that was given to execve. `path` has room for PATH_MAX bytes. */
static bool read_called_path(pid_t pid, char *path)
{
    uintptr_t address = find_execfn(pid);
    return address != 0 && memory_read_string(pid, address, path, PATH_MAX);
}

static bool is_file_of(pid_t pid, const struct stat *file)
{
    struct stat running;
    return stat(entry(pid, "exe"), &running) == 0 && running.st_dev == file->st_dev &&
           running.st_ino == file->st_ino;
}

bool inspect_is_running(pid_t pid, const char *file)
{
    struct stat status;
    return stat(file, &status) == 0 && is_file_of(pid, &status);
}

/* Open `path` as the traced process would resolve it. */
static int open_as(pid_t pid, const char *path)
{
    char name[PATH_MAX + 8];
    if (strncmp(path, "/dev/fd/", 8) == 0)
        path = entry(pid, path + strlen("/dev/"));
    else if (strncmp(path, "/proc/self/", 11) == 0)
        path = entry(pid, path + 11);
    else /* it may have a root or mounts of its own */
        path = entry(pid, strcat(strcpy(name, path[0] == '/' ? "root" : "cwd/"), path));
    return open(path, O_PATH | O_CLOEXEC);
}

/* A path can resolve to a different file for the keeper than it did for the process. This check
 * keeps a binary from being taken for a script when that happens. */
static bool is_elf(const char *file)
{
    char magic[SELFMAG];
    int fd = open(file, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return false;
    bool found = read(fd, magic, SELFMAG) == SELFMAG && memcmp(magic, ELFMAG, SELFMAG) == 0;
    close(fd);
    return found;
}

/* For a script the kernel runs its interpreter, with the called path among the first arguments.
 * Returns how many words come before that, and the resolved script; 0 if it is no script. */
static size_t find_script(pid_t pid, const char *path, char **argv, size_t argc, char *script)
{
    size_t words = 1;
    while (words < argc && words <= MOST_SHEBANG_WORDS && strcmp(argv[words], path) != 0)
        words++;
    int fd = words < argc && words <= MOST_SHEBANG_WORDS ? open_as(pid, path) : -1;
    if (fd < 0)
        return 0;
    char link[32];
    struct stat status;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (fstat(fd, &status) < 0 || !S_ISREG(status.st_mode) || is_file_of(pid, &status) ||
        is_elf(link) || !read_link(AT_FDCWD, link, script))
        words = 0;
    close(fd);
    return words;
}

void inspect_prepare(pid_t pid)
{
    static const char *const names[] = {"exe", "auxv", "cwd", "cmdline"};
    struct stat status;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        fstatat(proc_folder(pid), names[i], &status, AT_SYMLINK_NOFOLLOW);
}

bool inspect_and_ask(pid_t pid, int64_t parent_ticket)
{
    static char path[PATH_MAX], file[PATH_MAX], directory[PATH_MAX], script[PATH_MAX];
    size_t size, argc = 0;
    if (!read_link(proc_folder(pid), "exe", file) || !read_called_path(pid, path))
        return false;
    read_directory(pid, directory);
    char *text = read_entry(pid, "cmdline", &size);
    if (text == NULL || size == 0)
        return false;

    for (char *word = text; word < text + size; word += strlen(word) + 1)
        argc++;
    char **strings = job_allocate(NULL, (4 + argc) * sizeof *strings), **argv = strings + 4;
    for (size_t i = 0; i < argc; i++, text += strlen(text) + 1)
        argv[i] = text;
    size_t words = find_script(pid, path, argv, argc, script);
    strings[0] = path;
    strings[1] = words > 0 ? script : file;
    strings[2] = directory;
    strings[3] = words > 0 ? file : "";

    struct frame *frame = FRAME_OF(FRAME_EXEC, pid, parent_ticket, (int64_t)words);
    frame->strings = strings;
    frame->string_count = 4 + argc;
    report(frame);
    free(strings);
    return true;
}

static pid_t id_in_status(pid_t pid, const char *label, pid_t otherwise)
{
    size_t size;
    const char *status = read_entry(pid, "status", &size);
    const char *at = status != NULL ? strstr(status, label) : NULL;
    return at != NULL ? atoi(at + strlen(label)) : otherwise;
}

pid_t inspect_process(struct tracee *tracee)
{
    if (tracee->process == 0)
        tracee->process = id_in_status(tracee->pid, "\nTgid:", tracee->pid);
    return tracee->process;
}

pid_t inspect_parent_of(pid_t pid)
{
    return id_in_status(pid, "\nPPid:", 0);
}

/* The thread may be another keeper's, so its id can have changed hands unseen. */
pid_t inspect_tracer_of(pid_t pid)
{
    proc_forget(pid);
    return id_in_status(pid, "\nTracerPid:", -1);
}

/* Linux says that the code starts at 1 if it keeps the addresses from us. See proc_pid_stat(5). */
uint64_t inspect_stack_of(pid_t pid)
{
    size_t size;
    unsigned long long code = 1, stack = 0;
    const char *at = read_entry(pid, "stat", &size);
    at = at != NULL ? strrchr(at, ')') : NULL;
    for (int field = 2; at != NULL && field < 26; field++)
        at = strchr(at + 1, ' ');
    return at == NULL || sscanf(at, "%llu %*s %llu", &code, &stack) != 2 || code == 1 ? 1 : stack;
}

bool inspect_is_zombie(pid_t pid)
{
    size_t size;
    const char *status = read_entry(pid, "status", &size);
    return status == NULL || strstr(status, "\nState:\tZ") != NULL;
}

bool inspect_shares_ids(pid_t pid)
{
    size_t size;
    const char *status = read_entry(pid, "status", &size);
    const char *ids = status != NULL ? strstr(status, "\nNSpid:\t") : NULL;
    return ids == NULL || *strpbrk(ids + strlen("\nNSpid:\t"), "\t\n") == '\n';
}

static uint64_t signal_mask(const char *status, const char *label)
{
    const char *at = strstr(status, label);
    return at != NULL ? strtoull(at + strlen(label), NULL, 16) : 0;
}

bool inspect_heeds(pid_t pid, int signal_number)
{
    size_t size;
    const char *status = read_entry(pid, "status", &size);
    uint64_t heeded = status ? signal_mask(status, "\nSigCgt:") | signal_mask(status, "\nSigBlk:") : 0;
    return heeded >> (signal_number - 1) & 1;
}

static uint64_t waiting_signals(pid_t pid)
{
    size_t size;
    const char *status = read_entry(pid, "status", &size);
    if (status == NULL)
        return 0;
    uint64_t waiting = signal_mask(status, "\nSigPnd:") | signal_mask(status, "\nShdPnd:");
    return waiting & ~signal_mask(status, "\nSigBlk:") & ~signal_mask(status, "\nSigIgn:");
}

bool inspect_signal_waits(pid_t pid)
{
    return waiting_signals(pid) != 0;
}

/* Straight after an exec no signal has a handler. */
bool inspect_fatal_signal_waits(pid_t pid)
{
    static const int harmless[] = {SIGCHLD, SIGCONT, SIGURG,  SIGWINCH,
                                   SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU};
    uint64_t waiting = waiting_signals(pid);
    for (size_t i = 0; i < sizeof harmless / sizeof *harmless; i++)
        waiting &= ~((uint64_t)1 << (harmless[i] - 1));
    return waiting != 0;
}

/* Reading it for each new file would take a fifth of the keeper's time. */
mode_t inspect_umask(struct tracee *tracee)
{
    size_t size;
    if (tracee->umask_at != 0 && tracee->umask_at == tracees_umask_age())
        return tracee->umask;
    const char *status = read_entry(tracee->pid, "status", &size);
    const char *at = status != NULL ? strstr(status, "\nUmask:") : NULL;
    tracee->umask_at = at != NULL ? tracees_umask_age() : 0;
    return tracee->umask = at != NULL ? (mode_t)strtoul(at + strlen("\nUmask:"), NULL, 8) : 077;
}

dev_t inspect_terminal(pid_t pid)
{
    size_t size;
    unsigned device = 0;
    const char *fields = read_entry(pid, "stat", &size);
    if (fields != NULL && (fields = strrchr(fields, ')')) != NULL)
        sscanf(fields, ") %*c %*d %*d %*d %u", &device);
    return device;
}
