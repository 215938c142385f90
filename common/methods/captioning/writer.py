"""Captioning many inputs, with the metrics and samples that say how good the captions are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from statistics import fmean

from torch import Tensor

from common.core.batches import TensorDict, batches_by_size, chunks
from common.core.devices import Halving, batch_factor
from common.core.errors import UserError
from common.core.evaluation import Evaluator, Report
from common.core.samples import Sample, Table
from common.data.cache.features import FrozenFeatures
from common.methods.captioning.data import Clip, Clips
from common.methods.captioning.decoding import Search, beam_search
from common.methods.captioning.inputs import Inputs, collate
from common.methods.captioning.losses import token_losses
from common.methods.captioning.metrics import SentenceSimilarity, caption_headline, caption_metrics
from common.methods.captioning.model import Captioner
from common.methods.captioning.vocabulary import IGNORED, Vocabulary, split_words, teacher_forced

CLIP_BATCH_SIZE = 16
CAPTION_BATCH_SIZE = 16
VALUE_BATCH_SIZE = 1 << 21
CLIPS_LISTED = 100


@dataclass(frozen=True)
class CaptionWriter:
    """Writes captions for clips, and scores them against the references."""

    inputs: Inputs
    vocabulary: Vocabulary
    search: Search
    max_frames: int
    """A longer clip is captioned in parts."""
    smoothing: float
    similarity: SentenceSimilarity | None = None
    caches_features: bool = False
    """Whether the encoder is frozen, and the same inputs come again, as in validation."""

    def check_room(self, model: Captioner, clips: Sequence[Clip]) -> None:
        """Refuse a clip whose sound and text together are more than the decoder can read."""
        longest = model.decoder.longest
        if longest == math.inf:
            return
        for clip in clips:
            prefix = self.inputs.prefix_length(model, min(clip.length, self.max_frames))
            lengths = [
                self.search.max_tokens,
                *map(len, map(self.vocabulary.encode, clip.captions)),
            ]
            if (needed := prefix + max(lengths) + 1) > longest:
                raise UserError(
                    f"{clip.name} and its caption need {needed:,} positions, and the decoder has "
                    f"{longest:,}. Lower --max-seconds, or raise --bridge-seconds."
                )

    def captions(self, model: Captioner, evaluator: Evaluator, clips: Sequence[Clip]) -> list[str]:
        """Return a caption for each clip."""
        return self._work(model, evaluator, clips, with_losses=False)[0]

    def evaluate(self, model: Captioner, evaluator: Evaluator, clips: Sequence[Clip]) -> Report:
        """Caption the clips, and score that against their references."""
        hypotheses, sums = self._work(model, evaluator, clips, with_losses=True)
        tokens = sum(part["tokens"] for part in sums)
        names = ("loss", "cross_entropy", "token_accuracy")
        metrics = {name: sum(part[name] for part in sums) / tokens for name in names}
        pairs = list(zip(clips, hypotheses, strict=True))
        references = [clip.captions for clip in clips]
        metrics |= caption_metrics(hypotheses, references)
        if self.similarity:
            judge = partial(self.similarity.metrics, hypotheses, references, evaluator.device)
            metrics |= evaluator.once(judge)
        headline = None
        if len(clips) > 1:
            names_of_clips = [clip.name for clip in clips]
            headline = caption_headline(hypotheses, references, names_of_clips)
        else:
            del metrics["cider_d"]  # it weighs words by their rarity among clips, so it would be 0
        metrics["exact_match"] = fmean(
            split_words(text) in map(split_words, c.captions) for c, text in pairs
        )
        return Report(metrics, self._samples(pairs), headline=headline)

    def _work(
        self, model: Captioner, evaluator: Evaluator, clips: Sequence[Clip], with_losses: bool
    ) -> tuple[list[str], list[dict[str, float]]]:
        """Caption each clip. A long one gets all that is said of its parts, and silence none."""
        parts = [clip.parts(self.max_frames) for clip in clips]
        texts, sums = self._work_on_parts(model, evaluator, list(chain(*parts)), with_losses)
        in_turn = iter(texts)
        said = (
            [
                text
                for part, text in zip(clip_parts, in_turn, strict=False)
                if not self.inputs.is_silent(part)
            ]
            for clip_parts in parts
        )
        return ["; ".join(dict.fromkeys(texts)) for texts in said], sums

    def _work_on_parts(
        self, model: Captioner, evaluator: Evaluator, clips: Sequence[Clip], with_losses: bool
    ) -> tuple[list[str], list[dict[str, float]]]:
        cached = None
        if self.caches_features:
            cached = FrozenFeatures(self.inputs.frozen_encoder(model), Clips(clips))
            cached.fill(evaluator)

        def load(indices: Sequence[int]) -> TensorDict:
            if cached:
                return collate([cached[index] for index in indices])
            return self.inputs.batch([clips[index] for index in indices])

        def work(
            batch: TensorDict, indices: Sequence[int]
        ) -> tuple[dict[int, str], list[dict[str, float]]]:
            encoded = (batch["values"], batch["mask"]) if cached else model.encode(**batch)
            prefix, mask = model.prefix(*encoded)
            names = [clips[index].name for index in indices]
            evaluator.check_finite(prefix.float().sum((1, 2)).cpu().numpy(), names)
            hypotheses = beam_search(model, prefix, mask, self.vocabulary, self.search)
            references = [clips[index].captions if with_losses else () for index in indices]
            sums = self._losses(model, prefix, mask, references, evaluator.halving)
            return dict(zip(indices, map(self.vocabulary.decode, hypotheses), strict=True)), sums

        self.check_room(model, clips)
        sizes = [clip.size for clip in clips]
        factor = math.isqrt(batch_factor(evaluator.device))
        batches = batches_by_size(sizes, factor * CLIP_BATCH_SIZE, factor * VALUE_BATCH_SIZE)
        results = evaluator.map_loaded(work, load, batches)
        hypotheses = {index: text for texts, _ in results for index, text in texts.items()}
        return [hypotheses[i] for i in range(len(clips))], [s for _, sums in results for s in sums]

    def _losses(
        self,
        model: Captioner,
        prefix: Tensor,
        mask: Tensor,
        references: Sequence[Sequence[str]],
        halving: Halving,
    ) -> list[dict[str, float]]:
        pairs = [(row, text) for row, texts in enumerate(references) for text in texts]

        def loss_sums(run: range) -> dict[str, float]:
            rows = [pairs[i][0] for i in run]
            encoded = [self.vocabulary.encode(pairs[i][1]) for i in run]
            text = teacher_forced(self.vocabulary, encoded)
            tokens = text["tokens"].to(mask.device)
            targets = text["targets"].to(mask.device)
            logits = model.decode(prefix[rows], mask[rows], tokens)
            parts = token_losses(logits, targets, self.smoothing)
            parts["tokens"] = (targets != IGNORED).sum()
            return {name: value.item() for name, value in parts.items()}

        runs = chunks(len(pairs), CAPTION_BATCH_SIZE * math.isqrt(batch_factor(mask.device)))
        return [sums for run in runs for sums in halving.apply(loss_sums, run)]

    def _samples(self, pairs: Sequence[tuple[Clip, str]]) -> dict[str, Sample]:
        """Make a table of captions. The inputs shown come first, from all over the data."""
        shown = list(range(0, len(pairs), -(-len(pairs) // self.inputs.shown)))
        listed = dict.fromkeys([*shown, *range(0, len(pairs), -(-len(pairs) // CLIPS_LISTED))])
        samples = self.inputs.samples([pairs[i] for i in shown])
        header = ["file_name", "caption", "references"]
        rows = [[pairs[i][0].name, pairs[i][1], " | ".join(pairs[i][0].captions)] for i in listed]
        if self.inputs.modality.is_sound:
            files = [name + sample.suffix for name, sample in samples.items()]
            header = ["audio", *header]
            rows = [[file, *row] for file, row in zip_longest(files, rows, fillvalue="")]
        return samples | {"captions": Table(header, rows)}
