"""The world of one, in which a map's items and `solo` calls run.

`switch` moves the rank there and back. `world` has torch's process groups, `replicas` the pool's
DDP models, and `state` what other libraries cache.
"""
