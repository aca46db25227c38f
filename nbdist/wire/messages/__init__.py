"""The requests that the notebook makes, and the events that come back.

A `Request[T]` is answered by a `Reply` that holds a T. Users' values appear only as parcels.
"""

from nbdist.wire.messages.answers import *  # noqa: F403
from nbdist.wire.messages.events import *  # noqa: F403
from nbdist.wire.messages.requests import *  # noqa: F403
from nbdist.wire.messages.urgent import *  # noqa: F403
