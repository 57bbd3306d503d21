/* Which jobs of one name are a sweep.
 *
 * A job joins the sweep of its name if a member is queued or running, has just ended, or was
 * launched less than a minute ago. Later jobs begin a new sweep, unless one of them is a rerun of a
 * member, or all of them have the commands of members. A rerun, or a job with the same command,
 * takes the place of a member that had ended when it was launched. */
#pragma once

#include "launcher/records/folder.h"

/* The jobs that count in the sweep of `member`, which is one of `all`. They are in the order in
 * which their places were first taken. It does no I/O. */
struct selection sweep_members(const struct selection *all, const struct record *member);
bool sweep_same_command(const struct strv *a, const struct strv *b);
/* The job of this name that was launched last, whose sweep the name means; or NULL. */
struct record *sweep_latest(const struct records *records, const char *name);
/* Reads the sweep that the first typed word names. It is empty if that fails. */
struct selection sweep_read(struct records *records, struct error *err);
