"""Whether W&B's service may be used, and using it outside a run. Nothing here prompts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from common.core.errors import LockstepError, UserError, first_line


def has_key() -> bool:
    import wandb

    if wandb.run:  # while which the library does not log in
        return not (wandb.run.offline or wandb.run.disabled) or bool(wandb.run.settings.api_key)
    return bool(wandb.login(prompt=False, verify=False))


def release_service(exit_code: int | None = None) -> None:
    """End W&B's helper process, unless a run of the caller's, as in a notebook, still uses it."""
    import wandb

    if wandb.run is None:
        wandb.teardown(exit_code)


def is_online() -> bool:
    return os.environ.get("WANDB_MODE") not in ("offline", "dryrun", "disabled") and has_key()


@contextmanager
def asking_wandb(purpose: str) -> Iterator[Any]:
    """Yield the library, and turn its failures into one message. `purpose` follows "Cannot"."""
    os.environ.setdefault("WANDB_SILENT", "true")
    import wandb

    try:
        if not is_online():
            raise UserError(
                f"Cannot {purpose}: W&B is offline. Run `wandb login`, and leave WANDB_MODE unset."
            )
        yield wandb
    except LockstepError:
        raise
    except Exception as error:
        raise UserError(
            f"Cannot {purpose}: {first_line(error)}. Check the name, your access and the "
            f"connection."
        ) from None
    finally:
        with suppress(Exception):
            release_service()
