"""What fsspec's drivers raise, in our words. Their exceptions share no base class and no attributes."""

from __future__ import annotations

import errno
from collections.abc import Iterator

from tfless import errors
from tfless.errors import Error
from tfless.storage.remote import GIVE_CREDENTIALS, Refused, missing_package, unreachable
from tfless.storage.urls import GCS

# Parts of the names of the classes in botocore, aiohttp, requests, httpx and Azure's and Google's libraries.
_NETWORK_ERRORS = (
    "Connect",
    "Timeout",
    "Transport",
    "Payload",
    "Proxy",
    "IncompleteRead",
    "ResponseStream",
    "ChunkedEncoding",
    "ServiceRequest",
    "ServiceResponse",
)
_CREDENTIAL_ERRORS = ("Credential", "RefreshError", "TokenRetrieval", "ClientAuthentication")
_LONGEST_CHAIN = 8


def translate(error: Exception, protocol: str, detail: str) -> Error:
    """`detail` is the error's own text, without secrets."""
    status = status_of(error)
    if isinstance(error, ImportError):
        return _missing_driver(error, protocol, detail)
    if isinstance(error, ValueError) and str(error).startswith("Protocol not known"):
        return errors.InvalidArgumentError("fsspec knows no file system of this kind. Is it misspelt?")
    anonymous = "token=anon" if protocol in GCS else "anon=true"
    advice = f"{GIVE_CREDENTIALS}, or {anonymous} for a public bucket."
    # These come first, as adlfs calls any failure to read a version a missing file. gcsfs has only its text.
    if isinstance(error, PermissionError) or status in (401, 403) or str(error).startswith("Forbidden"):
        return Refused(f"the store refused access ({detail}). {advice}")
    if status >= 500 or status in (408, 429):
        return unreachable(detail)
    if isinstance(error, FileNotFoundError | NotADirectoryError) or status == 404:
        return errors.MissingFileError("no such file, or no such bucket.")
    if isinstance(error, FileExistsError) or status == 412:
        return errors.AlreadyExistsError("a file of that name is in the way.")
    if is_kind(error, *_NETWORK_ERRORS):
        return unreachable(detail)
    if is_kind(error, *_CREDENTIAL_ERRORS):
        return errors.PermissionDeniedError(f"no usable credentials were found. {advice}")
    if isinstance(error, NotImplementedError) or getattr(error, "errno", None) == errno.EROFS:
        return errors.UnimplementedError(f"this file system cannot do that ({detail}).")
    if isinstance(error, TypeError | ValueError):
        return errors.InvalidArgumentError(
            f"the URL or a storage option is not valid for this store ({detail})."
        )
    return errors.StorageError(f"the store failed: {detail}.")


def status_of(error: BaseException) -> int:
    """The HTTP status behind a driver's exception, or 0."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore.
            return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
        # huggingface_hub and Azure; gcsfs; aiohttp.
        for holder, name in ((response, "status_code"), (cause, "status"), (cause, "code")):
            status = getattr(holder, name, None)
            if isinstance(status, int):
                return status
    return 0


def is_kind(error: BaseException, *name_parts: str) -> bool:
    """Whether the error, or one that caused it, is of a class with one of these in its name."""
    names = [kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__]
    return any(part in name for name in names for part in name_parts)


def _causes(error: BaseException) -> Iterator[BaseException]:
    for _ in range(_LONGEST_CHAIN):
        yield error
        if error.__cause__ is None:
            return
        error = error.__cause__


def _missing_driver(error: ImportError, protocol: str, detail: str) -> Error:
    module = getattr(error.__cause__, "name", None) or error.name
    if not module:
        return errors.MissingPackageError(f"{detail}.")
    package = module.partition(".")[0]
    return missing_package(protocol, "'tfless[remote]'" if package == "s3fs" else package)
