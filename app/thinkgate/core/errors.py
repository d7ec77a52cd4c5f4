"""The two kinds of failure: one that a client is told about, and one that the operator has to mend."""

OVERFLOW = "context_length_exceeded"
BAD_OUTPUT = "invalid_model_output"


class SetupError(Exception):
    """A configuration that cannot work. The message says what to change."""


class ApiError(Exception):
    """A request's failure. Each dialect gives it its own shape; `param` is the field at fault."""

    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param = status, message, code, param
        self.headers: dict[str, str] = {}


class PromptTooLong(ApiError):
    """An overflow whose two figures are known."""

    def __init__(self, cause: ApiError, tokens: int, maximum: int) -> None:
        super().__init__(cause.status, cause.message, code=cause.code, param=cause.param)
        self.tokens, self.maximum = tokens, maximum


class AnswerOffSchema(ApiError):
    """An answer that does not fit its schema, for which Messages has a stop reason."""

    def __init__(self, cause: ApiError) -> None:
        super().__init__(cause.status, cause.message, code=cause.code)
        self.headers = cause.headers


def bad_request(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, message, code="invalid_value", param=param)


def too_costly(message: str) -> ApiError:
    return ApiError(400, message, code="request_too_complex")


def unsupported(param: str, why: str) -> ApiError:
    return ApiError(400, f"'{param}' is not supported: {why}.", code="unsupported_parameter", param=param)


def bad_output(message: str) -> ApiError:
    error = ApiError(502, message, code=BAD_OUTPUT)
    error.headers["x-should-retry"] = "false"  # the SDKs would ask again, and pay for each reply
    return error


def unavailable_model(cause: SetupError) -> ApiError:
    return ApiError(503, f"The model cannot be served: {cause}.", code="model_unavailable")
