"""URLs of data, and keeping the secrets that one may hold out of all that is written down."""

import re

SECRET_IN_URL = (
    "holds a password or a signed query, which would end up in the run's folder and in W&B. Give "
    "the plain URL, and the credentials in the environment, such as AWS_ACCESS_KEY_ID and "
    "AWS_SECRET_ACCESS_KEY, or in fsspec's configuration"
)
SCHEME = r"[A-Za-z][A-Za-z0-9+]+://"
SECRET = re.compile(rf"({SCHEME})(?:[^/@\s:]*:[^@\s]*@|(?<=https://)[^/@\s]+@)|\?[^\s=/]+=\S*")


def is_url(name: str) -> bool:
    """Whether a name is a URL, and no path."""
    return bool(re.match(SCHEME, name))


def holds_secret(name: str) -> bool:
    """Whether a URL holds a password or a signed query."""
    return "://" in name and bool(SECRET.search(name))


def without_secrets(text: str) -> str:
    """Remove passwords and signatures from the URLs in a text."""
    return SECRET.sub(lambda found: found[1] or "", text)
