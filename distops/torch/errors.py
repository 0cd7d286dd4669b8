"""Our errors as PyTorch's too, since programs written for Gloo catch RuntimeError."""

from torch.distributed import DistBackendError

from distops import errors


class MismatchError(errors.MismatchError, DistBackendError):  # type: ignore[misc]
    pass


class PeerLostError(errors.PeerLostError, DistBackendError):  # type: ignore[misc]
    pass


class CollectiveTimeout(errors.CollectiveTimeout, DistBackendError):  # type: ignore[misc]
    pass


class DeadlockError(errors.DeadlockError, CollectiveTimeout):
    pass


class ArgumentError(Exception):
    """Carries a bad argument that the communicator has not seen, so the peers do not know of it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


_TIMEOUT_ADVICE = " The timeout is an argument of init_process_group and of new_group."
_TWINS: dict[type, type[Exception]] = {
    errors.MismatchError: MismatchError,
    errors.PeerLostError: PeerLostError,
    errors.CollectiveTimeout: CollectiveTimeout,
    errors.DeadlockError: DeadlockError,
}


def for_torch(error: BaseException) -> BaseException:
    if type(error) not in _TWINS:
        return error
    advice = _TIMEOUT_ADVICE if type(error) is errors.CollectiveTimeout else ""
    twin = _TWINS[type(error)](f"{error}{advice}")
    vars(twin).update(vars(error))
    return twin.with_traceback(error.__traceback__)
