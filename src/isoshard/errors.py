"""The errors that isoshard raises on purpose."""


class InputError(ValueError):
    """The user gave us something wrong. The message holds the cause, the values and the fix."""


class RunError(RuntimeError):
    """The run cannot go on, for a reason that the message explains without a traceback."""


class PeerLostError(RunError):
    """Another rank ended while this one needed it. The cause is on that rank."""


class NotFiniteError(RunError):
    """A loss or a gradient must not reach the weights. All ranks raise it together."""
