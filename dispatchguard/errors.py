"""The errors that dispatchguard raises. Each takes only its message, so it survives pickling."""


class GuardError(RuntimeError):
    """The guard stopped an operation, or could not start."""


class OversizeError(GuardError):
    """An operand or a result is larger than the device can compute on."""


class RuleError(GuardError):
    """A rule file, or a reference to a rule, is wrong."""


class UnsupportedDtypeError(GuardError, TypeError):
    """A TypeError too, as torch's own refusal is, so that a library that asks for a dtype takes its other path."""
