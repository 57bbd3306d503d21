/* Reads a Python stack from outside its process, with py-spy. It runs in a helper, since a hung
 * driver can block whoever reads that process's memory. */
#pragma once

/* Receives {"pid"}. Sends {"stack"}, or {"problem"} with a reason for the user. */
int py_spy_helper_main(void);
