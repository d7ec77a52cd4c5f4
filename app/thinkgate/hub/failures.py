"""Says why Hugging Face did not give a repository, and what to do about it."""

from huggingface_hub import constants, get_token
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

_MISSING = "there is no such repository, or it is private and needs an HF_TOKEN that may read it"


def cause_of(error: BaseException) -> str:
    """A clause that names the cause."""
    match error:
        case GatedRepoError() if get_token():
            return "it is gated, and the account of HF_TOKEN or the saved login has no access; ask on the model's page"
        case GatedRepoError():
            return "it is gated; accept its terms on the model's page, and set HF_TOKEN"
        case RevisionNotFoundError():
            return "it has no such branch, tag or commit"
        case RepositoryNotFoundError():
            return _MISSING
        case HfHubHTTPError() if error.response.status_code == 401:
            return "the hub did not accept the token; check HF_TOKEN" if get_token() else _MISSING
        case HfHubHTTPError():
            status = f"{constants.ENDPOINT} answered with status {error.response.status_code}"
            return f"{status} ({_one_line(error.server_message)})" if error.server_message else status
        case HFValidationError():
            return "that is not a valid repository name"
        case OfflineModeIsEnabled():
            return "HF_HUB_OFFLINE is set, and the cache lacks it"
    if error.__cause__:  # the client wraps what went wrong, often in an error about the cache
        return cause_of(error.__cause__)
    if isinstance(error.__context__ or error, TimeoutError):
        return f"{constants.ENDPOINT} did not answer in time"
    return f"the download from {constants.ENDPOINT} failed: {_one_line(str(error)) or type(error).__name__}"


def _one_line(text: str) -> str:
    return " ".join(text.split())[:200].rstrip(".")
