"""The errors that dispatchguard raises. Each takes only its message, so it survives pickling."""


class GuardError(RuntimeError):
    """The guard stopped an operation, or could not start. Its other errors derive from this one.

    Example::

        >>> dispatchguard.guard(float64="half")
        Traceback (most recent call last):
        dispatchguard.errors.GuardError: float64='half' is not understood: use exact, float32 or error
    """


class OversizeError(GuardError):
    """An operand or a result is larger than the device can compute on.

    Example::

        >>> with dispatchguard.guard():
        ...     torch.ones(1, device="mps").expand(2**31).sum()
        Traceback (most recent call last):
        dispatchguard.errors.OversizeError: ... is too large for the device. ...
    """


class RuleError(GuardError):
    """A rule file, or a reference to a rule, is wrong.

    Example::

        >>> dispatchguard.guard(ignore="no-such-rule")
        Traceback (most recent call last):
        dispatchguard.errors.RuleError: cannot ignore ...
    """


class UnsupportedDtypeError(GuardError, TypeError):
    """A float64 tensor was asked for on the device, and ``strict=True`` forbids computing it on the CPU.

    It is a ``TypeError`` too, as torch's own refusal is, so a library that catches that falls back to float32.

    Example::

        >>> with dispatchguard.guard(strict=True):
        ...     torch.ones(2, dtype=torch.float64, device="mps")
        Traceback (most recent call last):
        dispatchguard.errors.UnsupportedDtypeError: ... which strict mode forbids. ...
    """
