"""The errors that isoshard raises on purpose."""


class InputError(ValueError):
    """A mistake in what the user gave us. The message holds the cause, the values and the fix."""


class RunError(RuntimeError):
    """A run that cannot go on, for a reason that the message explains without a traceback."""


class PeerLostError(RunError):
    """Another rank ended while this one needed it. The cause is on that rank."""


class NotFiniteError(RunError):
    """A loss or a gradient that must not reach the weights. All ranks raise it together."""
