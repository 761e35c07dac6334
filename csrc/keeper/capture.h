/* What undo needs from the keeper. It does not wait for a call's result: it leaves out the calls
 * that it can tell will fail, and undo copes with the rest. */
#ifndef EXECBROKER_CAPTURE_H
#define EXECBROKER_CAPTURE_H

#include "files.h"

/* capture.c */

/* Nanoseconds of the clock that orders changes. */
int64_t capture_clock(void);
/* Copy what a change is about to destroy. True if the call is now held, so that the broker can. */
bool capture_change(struct call *call, const struct change *change);
/* Tell the broker of that change, if there was one. The thread need not wait for this. */
void capture_finish(void);
/* Whether the call only sets the mode of an open file, and the last capture stands for it too. */
bool capture_covers(const struct call *call);
/* The broker is to hear of a change in another way, so the last capture stands for no more. */
void capture_interrupt(void);

/* file_watch.c */

enum zone { ZONE_OUTSIDE, ZONE_SAVED, ZONE_SKIPPED };
enum zone watch_zone(const char *path);

/* writers.c */

/* A file is about to change, so a WRITERS frame will be due. */
void writers_expect(void);
/* Send that frame now, if one is due at all. */
void writers_report(void);
/* Does what is due, and returns the sooner of `timeout` and the milliseconds until more is. */
int writers_tick(int timeout);

#endif
