"""Upload a checkpoint or a ladder to the hub, in one commit, after saying what that will do."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import validate_repo_id

from qworkbench.core.display import Shown, Table, size
from qworkbench.core.errors import CheckpointError, QWorkbenchError, SettingError, first_line, some
from qworkbench.core.files import expanded
from qworkbench.formats.common.contents import WEIGHTS
from qworkbench.formats.common.provenance import PROVENANCE_FILE
from qworkbench.models.loading.hub import causes, is_unreachable
from qworkbench.study.parcel import Parcel, parcel_of

HUBS_OWN = ".gitattributes"  # every repository starts with it
NEW, SAME, REPLACED, DELETED = "new", "there already", "replaces another", "deleted there"


@dataclass(frozen=True, repr=False)
class Push(Shown):
    """What a push does to the repository at `url`, and whether that has been `sent`.

    files: by path there, each one's bytes and whether it is "new", "there already", "replaces another" or is "deleted
        there". public: whether anyone can see the repository.
    """

    repo: str
    url: str
    public: bool
    files: Mapping[str, tuple[int, str]]
    notices: tuple[str, ...]
    sent: bool = False

    def table(self) -> Table:
        rows = [(name, size(count), fate) for name, (count, fate) in self.files.items()]
        total = size(sum(count for count, fate in self.files.values() if fate in (NEW, REPLACED)))
        seen = "PUBLIC: anyone can download it" if self.public else "private"
        note = f"{total} {'went' if self.sent else 'will go'} to {self.url}, which is {seen}."
        return Table(("file", "size", ""), rows, [*self.notices, note])


@dataclass
class Repository:
    """One on the hub, as it is now. Making one changes nothing there, and refuses what was not asked for."""

    name: str
    public: bool
    overwrite: bool
    _api: HfApi = field(default_factory=HfApi, init=False)

    def __post_init__(self) -> None:
        _check_name(self.name)
        if not (isinstance(self.public, bool) and isinstance(self.overwrite, bool)):
            raise SettingError("public and overwrite take True or False.", "Give one of those.")
        if not get_token():
            raise SettingError("You are not logged in to the hub.", "Run `hf auth login` with a token that may write.")
        with self._explaining():
            try:
                self._info: Any = self._api.model_info(self.name)
                listed = self._api.list_repo_tree(self.name, recursive=True, revision=self._info.sha)
                self._files = {each.path: each for each in listed if isinstance(each, RepoFile)}
            except RepositoryNotFoundError:
                self._info, self._files = None, {}
        if self._info and not self._info.private and not self.public:
            raise SettingError(
                f"{self.name} is public, so anyone could download what is sent.",
                "Pass public=True (--public) if you mean that, or name another repository.",
            )

    def planned(self, parcel: Parcel) -> Push:
        """What sending it would do. Others' files are never deleted, and replaced only with `overwrite`."""
        files = {name: (_bytes(content), self._fate(name, content)) for name, content in parcel.files.items()}
        others, notices = [name for name in self._files if name not in files and name != HUBS_OWN], [*parcel.notices]
        replaced = [name for name, (_, fate) in files.items() if fate == REPLACED]
        if (replaced or others) and not self.overwrite:
            what = f"other versions of {some(replaced)}" if replaced else f"other files: {some(others)}"
            raise CheckpointError(
                f"{self.name} holds {what}.", "Name another, or pass overwrite=True (--overwrite) to push into it."
            )
        stale = {name for folder in parcel.folders for name in self._pushed_before(folder)}.intersection(others)
        kept = [name for name in others if name not in stale]
        if rivals := [n for n in kept if n.endswith(WEIGHTS) and re.sub("[^/]*$", "", n) in parcel.folders]:
            raise CheckpointError(
                f"{self.name} holds other weights, which a reader might load in place of these: {some(rivals)}.",
                "Delete them on the hub, or name another repository.",
            )
        files |= {name: (self._files[name].size, DELETED) for name in sorted(stale)}
        notices += [f"These stay as they are there: {some(kept, 12)}."] if kept else []
        public = not self._info.private if self._info else self.public
        if self.public and not public:
            notices.append(f"{self.name} is private, and stays so. Its settings on the hub can change that.")
        return Push(self.name, f"{self._api.endpoint}/{self.name}", public, files, tuple(notices))

    def send(self, parcel: Parcel, plan: Push) -> Push:
        """It is one commit, so the repository has all or nothing. The hub keeps the large files that have arrived."""
        changes = [
            CommitOperationDelete(name) if fate == DELETED else CommitOperationAdd(name, parcel.files[name])
            for name, (_, fate) in plan.files.items()
            if fate != SAME
        ]
        with self._explaining():
            if not self._info:  # this fails if someone has made it meanwhile, perhaps in public
                self._api.create_repo(self.name, private=not self.public)
            if changes:
                parent = self._info.sha if self._info else None
                self._api.create_commit(
                    self.name, changes, commit_message="Upload with qworkbench", parent_commit=parent
                )
        return replace(plan, sent=True)

    def _fate(self, name: str, content: Path | bytes) -> str:
        if (there := self._files.get(name)) is None:
            return NEW
        if there.size != _bytes(content):
            return REPLACED
        # The hub knows a large file by its SHA-256, and a small one as git does.
        digest = hashlib.sha256() if there.lfs else hashlib.sha1(b"blob %d\0" % there.size, usedforsecurity=False)
        if isinstance(content, Path):
            with content.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        else:
            digest.update(content)
        return SAME if digest.hexdigest() == (there.lfs.sha256 if there.lfs else there.blob_id) else REPLACED

    def _pushed_before(self, folder: str) -> list[str]:
        """The files of the checkpoint that is in this folder there."""
        if (record := folder + PROVENANCE_FILE) not in self._files:
            return []
        with self._explaining(), TemporaryDirectory() as cache:
            path = self._api.hf_hub_download(self.name, record, revision=self._info.sha, cache_dir=cache)
            return [f"{folder}{name}" for name in json.loads(Path(path).read_bytes()).get("files", ())]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except QWorkbenchError:
            raise
        except Exception as error:
            statuses = {getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes(error)}
            if statuses & {401, 403}:
                raise CheckpointError(
                    f"The hub does not let your token write to {self.name}.",
                    "Check the owner's name, and run `hf auth login` with a token that may write there.",
                ) from error
            reason = "the hub cannot be reached" if is_unreachable(error) else first_line(error)
            raise CheckpointError(
                f"The push to {self.name} stopped: {reason.rstrip('.')}.",
                "Push again: large files that have arrived are not sent twice.",
            ) from error


def push(
    folder: str | PathLike[str], repo: str, *, public: bool = False, overwrite: bool = False, dry_run: bool = False
) -> Push:
    """Print what will be sent of a saved checkpoint or ladder, and upload it to the hub as `repo`, "owner/name".

    public: make a new repository public, or push into one that is. Otherwise it is private.
    overwrite: push into a repository that holds other files, and replace those of the same names.
    dry_run: only return the list.
    """
    return push_to(Repository(repo, public, overwrite), expanded(folder), dry_run)


def push_to(repository: Repository, folder: Path, dry_run: bool) -> Push:
    plan = repository.planned(parcel := parcel_of(folder, repository.name))
    if dry_run:
        return plan
    print(plan, flush=True)
    return repository.send(parcel, plan)


def _check_name(repo: object) -> None:
    try:
        validate_repo_id(repo if isinstance(repo, str) and "/" in repo else "")
    except HFValidationError:
        raise SettingError(f"{repo!r} cannot name a repository.", "Give one such as 'owner/name'.") from None


def _bytes(content: Path | bytes) -> int:
    return content.stat().st_size if isinstance(content, Path) else len(content)
