"""Warning where a data set's folders could mean something else than they were taken for."""

import re
from collections import Counter
from collections.abc import Mapping

from common.core.console import notice
from common.core.errors import first_few
from common.data.layout.folders import Folders, Place, are_parts
from common.data.layout.table_labels import plural
from common.data.layout.targets import Target
from common.data.reading import Reading
from common.data.splits.names import split_folders


def warn_of_other_readings(
    places: Mapping[Folders, Place], homes: Mapping[str, Folders], target: Target, reading: Reading
) -> None:
    """Warn of deeper folders, of folds, and of classes that are named like splits."""
    field = "{speaker}" if target.noun == "speaker" else "{label}"
    nouns = plural(target.noun).lower()
    training = {f: place for f, place in places.items() if place.split in ("", "train", "dev")}
    classes = sorted({place.label for place in training.values()} - {""})

    if not classes:
        last = sorted({folders[-1] for folders in training if folders})
        if are_parts(last):
            reading.doubts.append(
                f"The folders {first_few(last, 3)} look like folds or shards, and not like "
                f"{nouns}. Name the table of labels with --table. If they are, say so:"
                + reading.advice("--pattern", f"{field}/*")
            )
        return
    if alike := sorted(split_folders(classes)):
        notice(
            f"Warning: the folders {first_few(alike)} are taken for {nouns}, though they are named "
            "like splits. If they are splits, say so:" + reading.advice("--pattern", "{split}/**")
        )
    labelled = {folders: place.depth for folders, place in training.items() if place.label}
    deeper = {folders[at : at + 2] for folders, at in labelled.items()}
    has_sub_folders = all(len(folders) > at + 1 for folders, at in labelled.items())
    if not has_sub_folders or len(deeper) == len(classes):
        return
    if all(
        path.rpartition("/")[2].startswith(places[folders].label)
        for path, folders in homes.items()
        if folders in labelled
    ):
        return  # the files' own names confirm it
    names = Counter(
        path.rpartition("/")[2] for path, folders in homes.items() if folders in labelled
    )
    if all(
        count == len(labelled) and not re.search(r"\d\.", name) for name, count in names.items()
    ):
        return  # each of those folders is one export of an app
    depths = {len(folders) - at - 2 for folders, at in labelled.items()}
    if len(depths) > 1:
        return
    rest = "*/" * depths.pop() + "*"
    notice(
        f"Warning: the {len(classes):,} {nouns} are the folders {first_few(classes, 3)}, but each "
        f"holds further folders. If those are the {nouns}, take the first line for "
        f"{len(deeper):,}, or the second for {len({pair[1] for pair in deeper}):,} by their own "
        f"names:"
        + reading.advice("--pattern", f"{field}/{field}/{rest}")
        + reading.advice("--pattern", f"*/{field}/{rest}")
    )
