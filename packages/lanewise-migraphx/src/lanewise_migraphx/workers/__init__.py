"""The processes that compile, check and time, on this machine or on a cluster."""
