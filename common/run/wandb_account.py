"""Whether W&B's service may be used, and using it outside a run. Nothing here prompts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from common.core.errors import LockstepError, UserError, first_line


def has_key() -> bool:
    import wandb

    return bool(wandb.login(prompt=False, verify=False))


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
        if wandb.run is None:  # a notebook may have a run of its own
            with suppress(Exception):
                wandb.teardown()
