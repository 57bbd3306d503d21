/* The Python files of launcher/python, embedded at build time. */
#pragma once

extern const char store_py[];
