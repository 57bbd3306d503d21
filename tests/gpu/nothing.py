"""A job that is only there to be checked for."""
