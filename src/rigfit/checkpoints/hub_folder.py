"""A repository seen as a Folder. Whatever is read from it is remembered, so that a second plan needs no network."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from rigfit import __version__
from rigfit.checkpoints.failures import MissingModel
from rigfit.checkpoints.folder import CONTENT_HASH, File, Folder, read_header
from rigfit.checkpoints.header import Header, Ranges
from rigfit.checkpoints.hub_cache import Repository
from rigfit.checkpoints.hub_client import HubUnreachable, fetch_description, read_range
from rigfit.errors import RigfitError
from rigfit.files import data_dir, write_atomically

LISTING_LIFE_SECONDS = 3600
_PARALLEL_READS = 12
_Value = TypeVar("_Value")


class Listing(msgspec.Struct, frozen=True):
    commit: str
    files: dict[str, File]
    fetched_at: float


class _Lfs(msgspec.Struct):
    oid: str


class _Item(msgspec.Struct):
    type: str
    path: str
    size: Annotated[int, msgspec.Meta(ge=0, le=2**48)] = 0
    oid: str = ""
    lfs: _Lfs | None = None


class _Description(msgspec.Struct):
    commit: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{40}\Z")]
    tree: list[_Item]


class HubFolder(Folder):
    def __init__(self, repository: Repository, offline: bool) -> None:
        listing = _current_listing(repository, offline)
        self.repository = repository
        self.commit = listing.commit
        self.label = repository.name
        self.files = listing.files
        self._offline = offline

    def ranges(self, name: str) -> Ranges:
        return Ranges(f"{self.label}/{name}", self.files[name].size_bytes, partial(self._read, name))

    def headers(self, names: Sequence[str]) -> list[Header]:
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(_PARALLEL_READS)
        try:
            return list(pool.map(self._header, names))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def path(self, name: str = "") -> None:
        return None

    def content(self, name: str) -> bytes:
        return self._remembered(name, "content", bytes, partial(super().content, name))

    def _header(self, name: str) -> Header:
        return self._remembered(name, f"header-{__version__}", Header, partial(read_header, name, self.ranges(name)))

    def _remembered(self, name: str, aspect: str, kind: type[_Value], fetch: Callable[[], _Value]) -> _Value:
        path = _memory(self.repository) / f"{self.files[name].identity}.{aspect}"
        value = _recall(path, kind)
        if value is None:
            value = fetch()
            _remember(path, value)
        return value

    def _read(self, name: str, start: int, length: int) -> bytes:
        if self._offline:
            raise _not_at_hand(f"{self.label}/{name}")
        length = min(length, self.files[name].size_bytes - start)
        return read_range(self.repository, self.commit, name, start, length) if length > 0 else b""


def remembered_listing(repository: Repository) -> Listing | None:
    return _recall(_memory(repository) / "listing", Listing)


def _current_listing(repository: Repository, offline: bool) -> Listing:
    known = remembered_listing(repository)
    if known and (offline or 0 <= time.time() - known.fetched_at < LISTING_LIFE_SECONDS):
        return known
    if offline:
        raise _not_at_hand(repository.name)
    try:
        return _fetch_listing(repository)
    except HubUnreachable:
        if known is None:
            raise
        return known


def _fetch_listing(repository: Repository) -> Listing:
    try:
        description = msgspec.convert(fetch_description(repository), _Description)
    except msgspec.ValidationError as failure:
        cause = f"The hub's description of {repository.name} is not understood: {failure}."
        raise MissingModel(cause, "Check HF_ENDPOINT.") from failure
    files: dict[str, File] = {}
    complete = True
    for item in description.tree:
        if item.type != "file" or "\0" in item.path or {"", ".", ".."} & set(item.path.split("/")):
            continue
        identity = item.lfs.oid if item.lfs else item.oid
        # A gated repository hides its hashes until access is granted, and that listing must not outlive the grant.
        if not CONTENT_HASH.fullmatch(identity):
            identity, complete = f"{description.commit}-{len(files)}", False
        files[item.path] = File(item.size, identity)
    listing = Listing(description.commit, files, time.time() if complete else 0)
    _remember(_memory(repository) / "listing", listing)
    return listing


def _memory(repository: Repository) -> Path:
    return data_dir() / "hub" / repository.folder.name


def _recall(path: Path, kind: type[_Value]) -> _Value | None:
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=kind)
    except (OSError, msgspec.DecodeError):
        return None


def _remember(path: Path, value: object) -> None:
    """A full or read-only disk costs only the next plan's time."""
    with suppress(RigfitError):
        write_atomically(path, msgspec.msgpack.encode(value))


def _not_at_hand(what: str) -> HubUnreachable:
    return HubUnreachable(
        f"{what} is not on this disk, and the network is not to be used.",
        "Run once without --offline and HF_HUB_OFFLINE; after that its headers are remembered.",
    )
