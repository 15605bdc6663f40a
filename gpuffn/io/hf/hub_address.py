"""The ways in which people name a place on the Hugging Face Hub."""

import re
from typing import NamedTuple
from urllib.parse import quote

from gpuffn.errors import MissingFileError

MAIN = "main"
_TAGGED = re.compile(r"(.*?)(?::([\w.-]+))?", re.ASCII | re.DOTALL)
_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)", re.ASCII)
_URL = re.compile(r"(hf|https?)://|(hf|huggingface)\.co/", re.IGNORECASE)


class HubAddress(NamedTuple):
    repo_id: str
    tag: str | None = None
    """It picks one of the repository's GGUF files, as Q4_K_M does."""
    revision: str = MAIN
    path: str = ""
    """A file or a folder within the repository."""

    def __str__(self) -> str:
        """The plain id is used where it says all, since every other program reads that too."""
        place = self.repo_id
        if self.path or self.revision != MAIN:
            place = f"hf://{self.repo_id}@{quote(self.revision, safe='')}/{self.path}".removesuffix("/")
        return f"{place}:{self.tag}" if self.tag else place


def hub_address(text: str) -> HubAddress | None:
    """Read a Hub id or a URL. The result is None where the text has the form of neither."""
    match = _TAGGED.fullmatch(text)
    assert match
    place, tag = match.groups()
    if not _URL.match(place):
        return HubAddress(place, tag) if _ID.fullmatch(place) else None

    import huggingface_hub as hub  # It is slow to import.

    refusal = f"{text} is not the address of a model on the Hub"
    try:
        uri = hub.parse_hf_uri(place, hub.constants.ENDPOINT)
    except ValueError as error:
        raise MissingFileError(
            f"{refusal}. Give its page or one of its files there, or download it yourself."
        ) from error
    if uri.type != "model":
        raise MissingFileError(f"{refusal}, but of a {uri.type}")
    return HubAddress(uri.id, tag, uri.revision or MAIN, uri.path_in_repo)
