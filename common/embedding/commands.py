"""The commands `embed` and `index`, and the `.npz` files of embeddings."""

import zipfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from typer import Option

from common.core.console import notice
from common.core.errors import UserError, first_line
from common.core.evaluation import Evaluator
from common.core.outputs import Outputs
from common.core.storage import expand_home
from common.data.examples import Example, ExampleSet
from common.data.reader_options import Window
from common.data.reading import Reading
from common.data.sources.rows_by_split import each_source
from common.embedding.index import ApproximateSearch, digests_in, editing, is_index
from common.embedding.inference import EmbeddingPredictor
from common.embedding.windows import stored_windows, window_arrays
from common.encoding.modality import Modality
from common.models.exported import Exported
from common.models.prediction import Inference

DataSource = Annotated[str, Option(help="A file, or a folder or zip of them, as for training.")]
WindowSize = Annotated[
    float | None, Option(min=0, help="Cut recordings into so many rows, or sounds into seconds.")
]
Stride = Annotated[float | None, Option(min=0, help="From one window's start to the next.")]
ClassColumn = Annotated[str | None, Option(help="The column that names the class.")]
GroupColumn = Annotated[
    str | None,
    Option(help="The column of the camera or source. By default the run's, or a usual one."),
]


def embed_command(
    make_predictor: Callable[[Exported[Any]], EmbeddingPredictor],
) -> Callable[..., None]:
    """Return the command `embed` of a recipe with this predictor."""

    def embed(
        saved: Exported[Any],
        reading: Reading,
        outputs: Outputs,
        evaluator: Evaluator,
        data: Annotated[
            list[str], Option(help="A file, or a folder or zip of them. It may be repeated.")
        ],
        output: Annotated[Path, Option(help="A .npz file.")],
        window: WindowSize = None,
        stride: Stride = None,
    ) -> None:
        """Write each example's name and embedding."""
        output = outputs.file(output, ".npz")
        predictor = make_predictor(saved)
        predictor.evaluator = evaluator
        reader = predictor.reader(reading, window=window, stride=stride)
        examples = ExampleSet(
            replace(example, name=prefix + example.name)
            for source, prefix in each_source(data)
            for example in reader.read_gallery(source)
        )
        reading.refuse_unused_options()
        vectors = predictor.embed_examples(examples)
        evaluator.once(lambda: write_embeddings(outputs, output, examples, vectors, saved.digest))

    return embed


def with_groups(saved: Exported[Any], reading: Reading, column: str | None) -> Reading:
    """Read each example's group: in the named column, else in the run's, else in a usual one."""
    return replace(
        reading,
        options=replace(reading.options, group_column=column or saved.config.group_column),
        usual_groups=saved.config.usual_groups,
        inherited=reading.inherited if column else reading.inherited | {"group_column"},
    )


def index_command(
    make_predictor: Callable[[Exported[Any]], EmbeddingPredictor],
) -> Callable[..., None]:
    """Return the command `index` of a recipe with this predictor."""

    def index(
        saved: Exported[Any],
        reading: Reading,
        outputs: Outputs,
        evaluator: Evaluator,
        output: Annotated[
            Path, Option(help="The index: a folder, which is made if it is not there.")
        ],
        data: Annotated[
            list[str] | None, Option(help="Examples to add. It may be repeated.")
        ] = None,
        remove: Annotated[
            list[str] | None,
            Option(help="A name, folder, class or pattern to remove. It may be repeated."),
        ] = None,
        approximate: Annotated[
            bool | None,
            Option("--approximate/--exact", help="How the index is searched from now on."),
        ] = None,
        group_column: GroupColumn = None,
        window: WindowSize = None,
        stride: Stride = None,
    ) -> None:
        """Make an index of a gallery, add to it or remove from it. Only what is new is embedded."""
        if not (data or is_index(output)):
            raise UserError(
                f"{output} is not an index yet. Give the data to start it with as --data."
            )
        reading = with_groups(saved, reading, group_column)
        predictor = make_predictor(saved)
        predictor.evaluator = evaluator
        modality = predictor.modality
        reading = replace(reading, is_inspected=modality.is_sound)  # which keeps files to play
        reader = predictor.reader(reading, window=window, stride=stride)
        sources = {str(Path(source)): reader.read_gallery(source) for source in data or ()}
        reading.refuse_unused_options()
        folder = expand_home(output)
        embed = _embedding_new_examples(
            predictor, sources.values(), lambda: digests_in(folder, saved.digest, outputs.overwrite)
        )

        def edit() -> None:
            with editing(folder, saved.digest, outputs.overwrite) as gallery:
                news = [
                    f"Removed {gallery.remove(pattern):,} for {pattern}."
                    for pattern in remove or ()
                ]
                for source, examples in sources.items():
                    changed, embedded = gallery.add(examples, source, embed, modality)
                    news.append(
                        f"Added or updated {changed:,} of {source}, and embedded {embedded:,}."
                    )
                stays_approximate = gallery.approximate is not None and approximate is None
                gallery.approximate = None
                if gallery and (approximate or stays_approximate):
                    gallery.approximate, recall = ApproximateSearch.build(gallery.vectors)
                    news.append(
                        f"Approximate search has a recall of {recall:.3f} among the exact best ten."
                    )
            notice("\n".join([*news, f"{output} holds {len(gallery):,} {modality.noun}."]))

        evaluator.once(edit)

    return index


def _embedding_new_examples(
    predictor: EmbeddingPredictor, sets: Iterable[ExampleSet], indexed: Callable[[], set[str]]
) -> Callable[[ExampleSet], Tensor]:
    """Return what embeds examples for the main process, while it holds the index.

    Several processes first share out those whose digests are not `indexed`.
    """
    evaluator = predictor.evaluator
    vectors: dict[str, Tensor] = {}

    def embed_lacking(examples: Iterable[Example]) -> None:
        if lacking := {e.digest: e for e in examples if e.digest not in vectors}:
            embedded = F.normalize(predictor.embed_examples(ExampleSet(lacking.values())))
            vectors.update(zip(lacking, embedded, strict=True))

    def embed(examples: ExampleSet) -> Tensor:
        embed_lacking(examples)
        return torch.stack([vectors[digest] for digest in examples.digests()])

    if evaluator.process_count > 1:
        known = evaluator.once(indexed)
        for examples in sets:
            embed_lacking(example for example in examples if example.digest not in known)
        predictor.evaluator = Inference(evaluator.device)
    return embed


def write_embeddings(
    outputs: Outputs, path: Path, examples: ExampleSet, embeddings: Tensor, model: str
) -> None:
    """Write an .npz. `model` names the weights, so that two models are never compared."""
    replaced = ", in place of the file that was there" if path.exists() else ""
    names = examples.names
    windows = [e.window and replace(e.window, recording=e.name) for e in examples]
    places: dict[str, Any] = window_arrays(windows)
    with outputs.writing(path) as partial, partial.open("wb") as file:
        np.savez(file, names=np.array(names), embeddings=embeddings.numpy(), model=model, **places)
    notice(f"Wrote {len(names):,} embeddings of size {embeddings.shape[1]} to {path}{replaced}.")


def read_embeddings(
    path: Path, model: str, size: int
) -> tuple[list[str], list[Window | None], Tensor]:
    """Read the names, windows and vectors of an .npz that this `model` has written."""
    remedy = "Write it with this run's `embed`."
    try:
        with np.load(path) as arrays:
            names = arrays["names"]
            vectors = arrays["embeddings"].astype(np.float32)
            windows = stored_windows(arrays, names.size)
            maker = str(arrays.get("model", model))
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} is not a file of embeddings ({first_line(error)}). {remedy}"
        ) from None
    if maker != model:
        raise UserError(f"{path} holds the embeddings of another model. {remedy}")
    if not names.size or vectors.shape != (*names.shape, size) or not np.isfinite(vectors).all():
        raise UserError(f"{path} must hold {size} finite numbers for each name. {remedy}")
    return [str(name) for name in names], windows, torch.from_numpy(vectors)


def holds_embeddings(source: str, modality: Modality) -> bool:
    """Whether a source is what `embed` writes. An .npz may also hold series."""
    if not source.lower().endswith(".npz"):
        return False
    try:
        with zipfile.ZipFile(expand_home(source)) as archive:
            return "embeddings.npy" in archive.namelist() or ".npz" not in modality.kind.suffixes
    except (OSError, zipfile.BadZipFile):
        return True  # so that `read_embeddings` names what is wrong
