/* Handing each message of a link to the side that it is for. */
#include "debug.h"

#define MESSAGES_PER_TURN 64

void debug_receive(void)
{
    struct message *message;
    for (int turn = 0, link; turn < MESSAGES_PER_TURN && (link = link_receive(&message)) >= 0; turn++) {
        if (message == NULL) {
            debuggees_release(link, 0);
            waits_abandon(link);
            requests_abandon(link);
        } else if (message->kind == REQUEST) {
            debuggee_serve(link, message);
        } else if (message->kind == RELEASE) {
            debuggees_release(link, message->debugger);
        } else if (message->kind == ANSWER) {
            requests_answered(message);
        } else {
            waits_learn(link, message);
        }
    }
}
