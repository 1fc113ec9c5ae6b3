"""Git. Nothing here writes to the user's working tree, index, stash or list of worktrees."""

import contextlib
import datetime
import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from ..basics.errors import InputError
from ..basics.files import text_digest

KEPT_REVISIONS = 8
IN_USE_SECONDS = 24 * 3600  # a copy this fresh may be serving another gate
_LINKS = ".lpbench-links"


@dataclass(frozen=True)
class Repository:
    root: Path

    @staticmethod
    def around(folder: Path) -> "Repository | None":
        with contextlib.suppress(InputError):
            return Repository(
                Path(Repository(folder).git("rev-parse", "--show-toplevel")).resolve()
            )
        return None

    def git(self, *arguments: str, index: Path | None = None) -> str:
        # Inside a git hook these name the user's own index and folders.
        inherited = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "GIT_PREFIX")
        environment = {name: value for name, value in os.environ.items() if name not in inherited}
        if index:
            environment["GIT_INDEX_FILE"] = str(index)
        settings = ("core.sparseCheckout=false", "core.splitIndex=false", "core.fsmonitor=false")
        command = ["git", "--no-optional-locks", *(w for each in settings for w in ("-c", each))]
        try:
            done = subprocess.run(
                [*command, *arguments], cwd=self.root, env=environment, capture_output=True
            )
        except OSError as error:
            raise InputError(f"cannot run git ({error.strerror}); install it") from None
        if done.returncode:
            raise InputError(f"git {arguments[0]} failed: {os.fsdecode(done.stderr).strip()}")
        return os.fsdecode(done.stdout).rstrip("\n")

    def commit(self, reference: str) -> str:
        with contextlib.suppress(InputError):
            return self.git("rev-parse", "--verify", "--end-of-options", f"{reference}^{{commit}}")
        if self.is_shallow():
            raise InputError(
                f"this shallow clone has no {reference!r}; run `git fetch --unshallow origin "
                "'+refs/heads/*:refs/remotes/origin/*'`, or set fetch-depth: 0 in actions/checkout"
            )
        raise InputError(f"git knows no commit {reference!r}; check the name, commit, or fetch it")

    def is_shallow(self) -> bool:
        return self.git("rev-parse", "--is-shallow-repository") == "true"

    def describe(self, commit: str | None = None) -> dict[str, str | bool]:
        """A run's `commit`, `commit_time` and `dirty`, for `commit` or else the working tree."""
        dirty = commit is None and self._has_changes()
        try:
            name, stamp = self.git(
                "show", "-s", "--no-show-signature", "--format=%H %ct", commit or "HEAD"
            ).split()
        except InputError:  # nothing is committed yet
            return {"dirty": dirty}
        moment = datetime.datetime.fromtimestamp(int(stamp), datetime.UTC)
        return {"commit": name, "commit_time": moment.isoformat(), "dirty": dirty}

    def _has_changes(self) -> bool:
        """Of untracked files only code and suites count, so reports and run files do not."""
        tracked = self.git("status", "--porcelain", "--untracked-files=no")
        return bool(tracked or self.git("ls-files", "-o", "--exclude-standard", "*.py", "*.toml"))

    def copy_of(self, commit: str) -> Path:
        """The commit's files, cached, so that what was compiled there is compiled once."""
        cache = cache_folder() / "revisions"
        folder = cache / f"{commit[:16]}-{text_digest(str(self.root))}"
        try:
            cache.mkdir(parents=True, exist_ok=True)
            if not folder.is_dir():
                with tempfile.TemporaryDirectory(dir=cache) as building:
                    self._extract(commit, Path(building) / "files", Path(building) / "index")
                    with contextlib.suppress(OSError):  # another gate may have finished first
                        (Path(building) / "files").rename(folder)
            self._link_ignored(folder)
            os.utime(folder)
            _prune(cache)
        except OSError as error:
            raise InputError(
                f"cannot copy {commit[:10]} into {cache} ({error.strerror}); "
                "make room, or set LPBENCH_CACHE to another folder"
            ) from None
        return folder.resolve()

    def _extract(self, commit: str, folder: Path, index: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.git("read-tree", commit, index=index)
        self.git("checkout-index", "--all", f"--prefix={folder}/", index=index)
        for entry in self.git("ls-files", "--stage", "-z", index=index).split("\0"):
            about, _, path = entry.partition("\t")
            if about.startswith("160000") and (self.root / path / ".git").exists():
                index.unlink()
                Repository(self.root / path)._extract(about.split()[1], folder / path, index)

    def _link_ignored(self, folder: Path) -> None:
        """Build products that git ignores, such as compiled extensions, serve both sides."""
        record = folder / _LINKS
        before = set(record.read_bytes().split(b"\0")) if record.exists() else set()
        listed = self.git(
            "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
        )
        names = [Path(name) for name in listed.split("\0") if name]
        wanted = sorted(name for name in names if _is_build_product(self.root, name))
        for name in {Path(os.fsdecode(each)) for each in before if each}.difference(wanted):
            if (folder / name).is_symlink():
                (folder / name).unlink()
        linked = []
        for name in wanted:
            link = folder / name
            if not link.parent.resolve().is_relative_to(folder.resolve()):
                continue  # inside a folder that is linked already
            if not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(self.root / name)
            if link.is_symlink() and link.readlink() == self.root / name:
                linked.append(os.fsencode(name))
        record.write_bytes(b"\0".join(linked))


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lpbench"
    return Path(os.environ.get("LPBENCH_CACHE") or default).absolute()


def _is_build_product(root: Path, name: Path) -> bool:
    """Not a cache, which must follow each side's own code, and not an environment."""
    is_cache = any(part.startswith(".") or part == "__pycache__" for part in name.parts)
    return not is_cache and name.suffix != ".pyc" and not (root / name / "pyvenv.cfg").exists()


def _prune(cache: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # another gate is pruning too
        ages = sorted((time.time() - each.stat().st_mtime, each) for each in cache.iterdir())
        for age, folder in ages[KEPT_REVISIONS:]:
            if age > IN_USE_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)
