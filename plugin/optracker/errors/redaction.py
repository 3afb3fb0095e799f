"""Keeps tokens and passwords out of messages, and out of everything that we log or write."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

HIDDEN = "***"

_LONGEST_VALUE = 5000

# These patterns match a key that is written as lower-case words, such as "hub api key".
_ALWAYS_SECRET = re.compile(
    r"(password|passwd|passphrase|passcode|secret|credential|\bcred|\bpwd|\bpw|cookie)s?"
    r"( (hash|value|text|string|json|base|b|id|prod|dev|test))?$"
    r"|\b(o?auth|authorization|bearer|jwt|pat|sas|odbc connect|webhook( url)?)$"
    r"|(api|access|secret|private|license|account|encryption|signing|ssh|auth|client|app|master"
    r"|subscription|service|aws|hf|hub|wandb|comet|openai|anthropic) ?(key|token)s?"
    r"( (id|value|prod|dev|test))?$"
)
_USUALLY_SECRET = re.compile(r"(token|\bpass)$")
_MODELS_OWN = re.compile(
    r"\b(pad|padding|eos|bos|eot|eod|unk|cls|sep|mask|start|end|stop|special|image|video|audio"
    r"|class|dist|register|blank|placeholder|prefix|per|max|min|num|n|next|first|second|last"
    r"|single|one|two|multi|forward|backward|low|high|band) ?(token|pass)$"
)
_RANDOM_TEXT = re.compile(r"(?=.*\d.*\d)(?=.*[A-Za-z])[A-Za-z0-9+/=-]{16,}")
_NO_VALUE = {"", "true", "false", "null", "none", "???", HIDDEN}
_SECRET_PARAMETERS = {"key", "sig", "signature", "x-amz-signature", "x-goog-signature", "code"}
_DATABASES = {"postgresql", "postgres", "mysql", "mariadb", "mssql", "oracle", "sqlite"}

_KNOWN_TOKEN = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        (?:hf|api_org|gh[pousr]|gsk|r8|npm)_[A-Za-z0-9]{20,}
      | (?:github_pat_|glpat-|wandb_v1_|pypi-AgE|ya29\.|AIza|[sr]k_live_)[\w-]{20,}
      | sk-(?=[\w-]*[A-Za-z0-9]{16})[\w-]{20,}
      | xox[abeprs]-[\w-]{10,} | dapi[0-9a-f]{32}(?:-\d)? | A[KS]IA[A-Z0-9]{16}
      | eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]* | (?<=Bearer\ )[\w.~+/=-]{8,}
      | (?<=hooks\.slack\.com/services/)[\w/]+
      | -----BEGIN[A-Z\ ]*PRIVATE\ KEY-----[\s\S]*
    )""",
    re.VERBOSE,
)
# This pattern only finds a URI in a text. `public_uri` parses it.
_URI = re.compile(r"""(?<![\w+.-])[\w+.-]+://(?:(?:(?!://)\S)*@)?(?:(?![\w+]+://)[^\s"'])*""")
_KEY = re.compile(
    r"""(?<![\w./-])(?:--(?P<flag>[\w-]+)\ +(?!-)
      | (?P<key>[\w./-]+)(?:\ *=\ *|["']:\ *|:(?![/\s])))
      | (?<=[{,])\ *(?P<entry>[\w.-]+)\ *:\ +""",
    re.VERBOSE,
)
_VALUE = re.compile(
    r"""'(?:\\.|[^'\\])*'?|"(?:\\.|[^"\\])*"?|\[[^\]]*\]?|\$?\{[^}]*\}?
      | (?:Bearer\ |Basic\ |Token\ )?(?:[^\s,;"'}]|[,;"'}](?![\s,}\]]|$|["']?[\w.-]+["']?[:=]))*""",
    re.VERBOSE,
)

_remembered: dict[str, str] = {}


def redact(text: str) -> str:
    """Hides the secrets in any text, such as a message or a run's name."""
    for secret in sorted(_remembered, key=len, reverse=True):
        text = text.replace(secret, _remembered[secret])
    for name, value in list(os.environ.items()):
        if value in text and is_secret(name, value) and _is_distinctive(value):
            text = text.replace(value, HIDDEN)
    text = _URI.sub(_without_credentials, text)
    return _KNOWN_TOKEN.sub(HIDDEN, _without_secret_values(text))


def redact_override(override: str) -> str:
    """Hides the secrets in one `key=value`, whose value may hold spaces or be malformed."""
    key, equals, value = override.partition("=")
    if equals and is_secret(key, value):
        return f"{redact(key)}={HIDDEN}"
    if re.fullmatch(r"[\w+~.@/-]+", key) and equals:
        return f"{key}={_redact_value(value)}"
    return _redact_value(override)


def redact_config(config: Any, key: str = "") -> Any:
    """Returns a copy of nested mappings and lists, with their secret values hidden."""
    if isinstance(config, Mapping):
        return {name: redact_config(value, f"{key}.{name}") for name, value in config.items()}
    if isinstance(config, list | tuple):
        items = [redact_config(item, key) for item in config]
        return tuple(items) if isinstance(config, tuple) else items
    if is_secret(key, text := str(config)):
        return HIDDEN
    redacted = redact_override(text)
    return config if redacted == text else redacted


def remember_overrides(overrides: Iterable[str]) -> None:
    """Makes `redact` recognise these overrides' secrets wherever a library repeats them."""
    for override in overrides:
        if (redacted := redact_override(override)) != override:
            _remembered[override.lstrip("+~")] = redacted.lstrip("+~")
            key, _, value = override.partition("=")
            remember_config(value.strip("'\""), key)


def remember_config(config: Any, key: str) -> None:
    """Makes `redact` recognise this config's secrets, also where they lack their keys."""
    for path, value in _leaves(config, key):
        if is_secret(path, value) and _is_distinctive(value):
            _remembered[value] = HIDDEN


def is_secret(key: str, value: str) -> bool:
    """Whether this value is a secret, judged by its key. The key may be a dotted path."""
    value = value.strip().strip("'\"")
    if value.lower() in _NO_VALUE or re.fullmatch(r"\$\{[\w.]+(:\w+)?\}", value):
        return False  # An interpolation only says where the secret is kept.
    parts = [_words(part) for part in re.split(r"[./]", key)]
    if any(_ALWAYS_SECRET.search(words) for words in (*parts, " ".join(parts[-2:]))):
        return True
    if _USUALLY_SECRET.search(parts[-1]):
        return not _MODELS_OWN.search(parts[-1]) and not re.fullmatch(r"<.*>|\d{1,3}", value)
    return parts[-1].endswith("key") and bool(_RANDOM_TEXT.fullmatch(value))


def public_uri(uri: str) -> str:
    """Returns the URI without its user, its password and its secret query parameters."""
    uri = _without_secret_parameters(uri)
    scheme, separator, rest = uri.partition("://")
    if "@" not in rest or not _has_user(uri):
        return uri
    # A password may hold an unescaped "@", so the host follows the last one before the query.
    at = re.split(r"\?\w+=", rest)[0].rfind("@")
    return scheme + separator + rest[(at if at >= 0 else rest.rfind("@")) + 1 :]


def without_parts_of(uri: str, message: str) -> str:
    """Hides each piece of the URI's secrets. A driver may have taken one for a host or a port."""
    public = public_uri(uri)
    message = message.replace(uri, public)
    pieces = set(re.findall(r"\w{3,}", f"{uri} {unquote(uri)}")) - set(re.findall(r"\w+", public))
    for piece in pieces - {"password", "token", "user"}:
        message = re.sub(rf"(?<![^\W_]){piece}(?![^\W_])", HIDDEN, message, flags=re.IGNORECASE)
    return redact(message)


def _has_user(uri: str) -> bool:
    """Asks the parser that MLflow's store uses. A URI that it cannot read may hold anything."""
    try:
        if uri.partition("://")[0].partition("+")[0].lower() in _DATABASES:
            from sqlalchemy.engine import make_url

            return make_url(uri).username is not None
        parts = urlsplit(uri)
        # What looks like a port may be the start of a password with a "/", "?" or "#" in it.
        return parts.username is not None or ":" in parts.netloc
    except Exception:
        return True


def _without_secret_parameters(uri: str) -> str:
    address, *parameters = re.split(r"(?=[?&])", uri)
    kept, is_hiding = "", False
    for parameter in parameters:
        key, equals, value = unquote(parameter[1:]).partition("=")
        if equals:  # A piece without "=" is the rest of the value before it.
            is_hiding = key.lower() in _SECRET_PARAMETERS or is_secret(key, value)
        if not is_hiding:
            kept += parameter
    return address + (parameters[0][0] + kept[1:] if kept else "")


def _without_credentials(found: re.Match[str]) -> str:
    uri = found[0].rstrip(".,:;)]}")
    return public_uri(uri) + found[0][len(uri) :]


def _redact_value(value: str) -> str:
    """A value that is one URI is parsed whole, since its password may hold a space or a quote."""
    bare = value.strip("'\"")
    if re.match(r"[\w+.-]+://", bare) and bare.count("://") == 1:
        value = value.replace(bare, public_uri(bare))
    return redact(value)


def _without_secret_values(text: str) -> str:
    kept, position = [], 0
    for key in _KEY.finditer(text):
        name = key["flag"] or key["key"] or key["entry"]
        value = _VALUE.match(text, key.end(), key.end() + _LONGEST_VALUE)
        if value and key.start() >= position and is_secret(name, value[0]):
            kept += [text[position : key.end()], HIDDEN]
            position = value.end()
    return "".join([*kept, text[position:]])


def _words(key: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)).lower()


def _is_distinctive(value: str) -> bool:
    """Whether a secret can be hidden in any text, without hiding a common word or a path."""
    is_word = value.isalpha() and value.islower() and len(value) < 16
    return len(value) >= 8 and not is_word and not os.path.exists(value)  # noqa: PTH110


def _leaves(config: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(config, Mapping):
        for name, value in config.items():
            yield from _leaves(value, f"{key}.{name}")
    elif isinstance(config, list | tuple):
        for item in config:
            yield from _leaves(item, key)
    else:
        yield key, str(config)
