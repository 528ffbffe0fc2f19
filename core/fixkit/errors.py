"""The errors that fixkit raises."""


class FixkitError(Exception):
    """Base of every error of ours. Its text names the cause and the remedy.

    Attributes:
        topic: The topic of the ``stopped`` finding that a report gets for it.
    """

    topic = ""


class ConfigError(FixkitError):
    """A config that cannot be found, parsed or understood."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether torch could not allocate memory. Only CUDA's allocator has a type for that."""
    signs = ("out of memory", "DefaultCPUAllocator", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
