/* "host", "host:port", "[v6]:port" or a bare IPv6 address. */
#pragma once

/* Gives the host, which may be empty, or NULL for a bad port. `port` is left alone if none is
 * given. */
char *endpoint_parse(const char *text, int *port);
