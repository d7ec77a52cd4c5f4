"""The two kinds of failure: one that a client is told about, and one that the operator has to mend.

Any other exception is a bug in the gateway. Its message may hold a client's text, so it is neither sent nor logged.
"""

OVERFLOW = "context_length_exceeded"
BAD_OUTPUT = "invalid_model_output"


class SetupError(Exception):
    """A configuration that cannot work. The message says what to change."""


class ApiError(Exception):
    """A request's failure. Each dialect gives it its own shape; `param` is the field at fault."""

    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.headers: dict[str, str] = {}
        self.engine_status: int | None = None  # that of the engine's response, if it is the cause


class PromptTooLong(ApiError):
    """A prompt that does not fit the context, where both its length and the context's are known."""

    def __init__(self, cause: ApiError, tokens: int, maximum: int) -> None:
        super().__init__(cause.status, cause.message, code=cause.code, param=cause.param)
        self.tokens = tokens
        self.maximum = maximum


class AnswerOffSchema(ApiError):
    """An answer that does not fit its schema, for which Messages has a stop reason."""

    def __init__(self, cause: ApiError) -> None:
        super().__init__(cause.status, cause.message, code=cause.code)
        self.headers = cause.headers


class EngineAborted(ApiError):
    """A reply that the engine gave up, as it does when a trainer replaces the weights. The text so far is sound."""


def bad_request(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, message, code="invalid_value", param=param)


def too_costly(message: str) -> ApiError:
    """A request that is valid, but would take more time or memory than one may have."""
    return ApiError(400, message, code="request_too_complex")


def unsupported(param: str, why: str) -> ApiError:
    return ApiError(400, f"'{param}' is not supported: {why}.", code="unsupported_parameter", param=param)


def bad_output(message: str) -> ApiError:
    """A reply that does not hold what its request demands."""
    error = ApiError(502, message, code=BAD_OUTPUT)
    error.headers["x-should-retry"] = "false"  # The SDKs would ask again, and pay for each reply.
    return error


def unavailable_model(cause: SetupError) -> ApiError:
    return ApiError(503, f"The model cannot be served: {cause}.", code="model_unavailable")
