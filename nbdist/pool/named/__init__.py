"""Pools that outlive their kernel.

    kernel: Dispatcher -> attachment == channel ==> daemon: custody -> Supervisor -> Cluster

The daemon runs the same cluster and supervisor as a kernel does for a pool with no name.
`registry` is how kernels and the command line find it, and `log` is its output on disk.
"""
