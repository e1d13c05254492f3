"""Downloads from Hugging Face into eke's own cache."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eke.errors import BadInput, EkeError, first_line
from eke.files import data_dir
from eke.model.header import HeaderError
from eke.progress import QUIET, Progress


@contextlib.contextmanager
def explained(repo: str) -> Iterator[None]:
    """Turns the hub's failures into eke's."""
    from huggingface_hub import errors

    try:
        yield
    except (EkeError, HeaderError):
        raise
    except errors.GatedRepoError as error:
        raise BadInput(f"{repo} is gated. Accept its terms, then set HF_TOKEN.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise BadInput(
            f"Hugging Face has no repository {repo}. Check the name; a private one needs HF_TOKEN."
        ) from error
    except Exception as error:  # the hub's transport errors share no base class
        raise EkeError(
            f"Cannot download from {repo} ({first_line(error.__cause__ or error)}). "
            "Check the network and try again."
        ) from error


def list_files(repo: str) -> list[str]:
    """Lists the repository's files or, without a network, those downloaded before."""
    from huggingface_hub import model_info

    try:
        with explained(repo):
            return [file.rfilename for file in model_info(repo, timeout=30).siblings or []]
    except BadInput:
        raise
    except EkeError:
        snapshots = data_dir("cache", "hub") / f"models--{repo.replace('/', '--')}" / "snapshots"
        kept = [p.relative_to(s).as_posix() for s in snapshots.glob("*") for p in s.rglob("*.gguf")]
        if not kept:
            raise
        return kept


def download(repo: str, name: str, progress: Progress = QUIET) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            progress.doing(f"Downloading {name}", self.n / self.total if self.total else None)

    cache = data_dir("cache", "hub")
    with explained(repo):
        kept = try_to_load_from_cache(repo, name, cache_dir=cache)
        if isinstance(kept, str):
            return Path(kept)
        progress.doing(f"Downloading {name}")
        return Path(hf_hub_download(repo, name, cache_dir=cache, tqdm_class=Bar))
