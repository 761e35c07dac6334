/* pids.c: what the sandbox is told of the servers outside it. */
#pragma once

#include "files.h"

void pids_stop_kill(struct call *call);
void pids_stop_pidfd(struct call *call);
/* True if the call is now held. Once it is let go, its handler starts afresh. */
bool pids_stop_lock(struct call *call, const struct change *change);
