"""What differs when the MLflow store is a Databricks workspace."""

from contextlib import suppress

_CURRENT_USER = "/api/2.0/preview/scim/v2/Me"


def is_databricks(uri: str) -> bool:
    return uri == "databricks" or uri.startswith("databricks://")


def workspace_address(uri: str) -> str:
    """Finds the workspace as MLflow does for the links that it prints itself."""
    from mlflow.utils.databricks_utils import get_databricks_host_creds, get_workspace_url

    # Inside a notebook, the credentials of the default profile name an internal host.
    host = (uri == "databricks" and get_workspace_url()) or get_databricks_host_creds(uri).host
    return str(host if "://" in host else f"https://{host}").partition("?")[0].rstrip("/")


def experiment_path(uri: str, name: str) -> str:
    """An experiment's name must be an absolute path. The user's own folder is the first choice."""
    from mlflow.utils.databricks_utils import get_databricks_host_creds
    from mlflow.utils.rest_utils import http_request

    with suppress(Exception):  # Not every token may ask whose it is.
        answer = http_request(get_databricks_host_creds(uri), _CURRENT_USER, "GET", max_retries=0)
        return f"/Users/{answer.json()['userName']}/{name}"
    return f"/Shared/{name}"
