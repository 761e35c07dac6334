"""The list of live sessions, and the requests that other processes send to one."""
