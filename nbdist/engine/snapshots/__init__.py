"""Snapshots of the training state, in host memory that the keeper owns.

    service ──> saving, rescue ──> entries ──> packing ──> parts ──> memory ──> the keeper's vault
           └──> loading ─────────> restoring ──┘

All ranks take each step together (`team`), and each decides alike from what all have said.
"""
