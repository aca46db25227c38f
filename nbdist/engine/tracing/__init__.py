"""`--trace` on a rank: when to record, recording, and reducing what was recorded."""
