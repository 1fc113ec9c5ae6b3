"""What differs between a base revision and the code that is gated."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from ...basics.errors import InputError
from .git import Repository


@dataclass(frozen=True)
class Changes:
    """Paths are from the repository's root."""

    files: frozenset[Path]  # edited, added or deleted, also inside submodules
    deleted: frozenset[Path]
    renamed: dict[Path, Path]  # from the new name to the old
    tracked: tuple[Path, ...]

    def origin_of(self, path: Path) -> Path | None:
        """The file that `path` was moved from. Git misses a move that is not staged, or that
        comes with a large edit, so the only deleted file of the same name counts too."""
        namesakes = [each for each in self.deleted if each.name == path.name]
        return self.renamed.get(path) or (namesakes[0] if len(namesakes) == 1 else None)


def changes_since(repository: Repository, base: str, candidate: str | None = None) -> Changes:
    """Up to the revision `candidate`, or else the working tree."""
    span = [base, *filter(None, [candidate])]
    words = iter(repository.listed("diff", "--name-status", "--find-renames=30%", *span, "--"))
    files, deleted, renamed = set(), set(), {}
    for status in words:
        files.add(path := Path(next(words)))
        if status[0] in "DR":
            deleted.add(path)
        if status[0] in "RC":
            renamed[Path(next(words))] = path
    untracked = [] if candidate else repository.listed("ls-files", "--others", "--exclude-standard")
    files |= {*renamed, *map(Path, untracked)}
    for path in [each for each in files if (repository.root / each / ".git").exists()]:
        with contextlib.suppress(InputError):  # the base may not have it
            ends = [repository.git("rev-parse", f"{commit}:{path}") for commit in span]
            inner = changes_since(Repository(repository.root / path), *ends)
            files |= {path / each for each in inner.files}
    tracked = repository.listed("ls-files", "--recurse-submodules")
    return Changes(frozenset(files), frozenset(deleted), renamed, tuple(map(Path, tracked)))
