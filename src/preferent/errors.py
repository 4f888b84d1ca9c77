"""The exceptions that callers may catch. Each message gives the cause, the location and the fix."""

from preferent.common.formatting import escape_control_characters


class UserError(Exception):
    """An error that the user can fix. The shell prints its message and exits with status 2."""

    def __init__(self, message: str) -> None:
        super().__init__(escape_control_characters(message))


class ConfigError(UserError):
    """An option or a recipe key is unknown, missing, invalid, or in conflict with another."""


class DataError(UserError):
    """A data source cannot be read, is ambiguous, or does not suit the command or the chat template."""


class ModelError(UserError):
    """A model, adapter, tokenizer or saved agent cannot be loaded, trained or saved as requested."""


class RunDirectoryError(UserError):
    """An output path is occupied, locked, corrupt, or holds a run with other settings."""


class RewardError(UserError):
    """A reward or an attribute function failed, or returned an invalid value."""


class JudgeError(UserError):
    """A judge is unreachable, returns no usable labels, or is no better than chance."""


class ServerError(UserError):
    """A rollout or teacher server is unreachable, rejects a request, or serves another model."""


class EnvError(UserError):
    """An environment cannot be created or does not suit the algorithm, or every tool call fails."""


class TrainingError(UserError):
    """Training cannot continue: the loss is not finite, memory ran out, or a numerical check failed."""


class DependencyError(UserError):
    """An optional package that the command needs is not installed."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it was saved."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal
