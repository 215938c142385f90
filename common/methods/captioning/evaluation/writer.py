"""Captioning many clips, and the metrics and samples that say how good the captions are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import ClassVar

from torch import Tensor

from common.audio.files import decode_audio
from common.audio.silence import silent_level
from common.core.batches import batches_by_size, chunks
from common.core.devices import batch_factor
from common.core.errors import UserError
from common.core.evaluation import Evaluator, Report
from common.core.memory import Halving
from common.core.samples import Sample, Sound, Table
from common.data.files.listing import File
from common.methods.captioning.beam_search import Search, beam_search
from common.methods.captioning.data.clips import Clip, sound_batch
from common.methods.captioning.evaluation.meaning import SentenceSimilarity
from common.methods.captioning.evaluation.metrics import caption_metrics
from common.methods.captioning.losses import token_losses
from common.methods.captioning.model import Captioner
from common.methods.captioning.vocabulary import IGNORED, Vocabulary, split_words, teacher_forced

CLIPS_AT_ONCE, CAPTIONS_AT_ONCE, VALUES_AT_ONCE = 16, 16, 1 << 21
CLIPS_LISTED, CLIPS_PLAYED, PLAYING_RATE = 100, 6, 16_000


@dataclass(frozen=True)
class CaptionWriter:
    """Writes captions for clips, and scores them against the references."""

    vocabulary: Vocabulary
    search: Search
    most_frames: int
    """A longer clip is captioned in parts."""
    smoothing: float
    similarity: SentenceSimilarity | None = None

    def check_room(self, model: Captioner, clips: Sequence[Clip]) -> None:
        """Refuse a clip whose sound and text together are more than the decoder can read."""
        encoder, longest = model.encoder, model.decoder.longest
        if longest == math.inf:
            return
        for clip in clips:
            heard = min(clip.length, self.most_frames)
            frames = heard * encoder.frames_per_second / encoder.inputs_per_second
            lengths = [
                self.search.max_tokens,
                *map(len, map(self.vocabulary.encode, clip.captions)),
            ]
            if (needed := math.ceil((frames + 1) / model.stride) + max(lengths) + 2) > longest:
                raise UserError(
                    f"{clip.name} and its caption need {needed:,} positions, and the decoder has "
                    f"{longest:,}. Lower --max-seconds, or raise --bridge-seconds."
                )

    def captions(self, model: Captioner, evaluator: Evaluator, clips: Sequence[Clip]) -> list[str]:
        return self._work(model, evaluator, clips, with_losses=False)[0]

    def evaluate(self, model: Captioner, evaluator: Evaluator, clips: Sequence[Clip]) -> Report:
        hypotheses, sums = self._work(model, evaluator, clips, with_losses=True)
        tokens = sum(part["tokens"] for part in sums)
        names = ("loss", "cross_entropy", "token_accuracy")
        metrics = {name: sum(part[name] for part in sums) / tokens for name in names}
        pairs = list(zip(clips, hypotheses, strict=True))
        metrics |= caption_metrics(hypotheses, [clip.captions for clip in clips])
        if self.similarity:
            metrics |= self.similarity.metrics(hypotheses, [clip.captions for clip in clips])
        if len(clips) == 1:
            del metrics["cider_d"]  # it weighs words by their rarity among clips, so it would be 0
        metrics["exact_match"] = fmean(
            split_words(text) in map(split_words, c.captions) for c, text in pairs
        )
        return Report(metrics, _samples(pairs))

    def _work(
        self, model: Captioner, evaluator: Evaluator, clips: Sequence[Clip], with_losses: bool
    ) -> tuple[list[str], list[dict[str, float]]]:
        """Caption each clip. A long one gets all that is said of its parts, and silence none."""
        parts = [clip.parts(self.most_frames) for clip in clips]
        texts, sums = self._work_on_parts(model, evaluator, list(chain(*parts)), with_losses)
        silence, in_turn = silent_level(model.encoder.spectrogram), iter(texts)
        said = (
            [text for part, text in zip(own, in_turn, strict=False) if part.values.max() > silence]
            for own in parts
        )
        return ["; ".join(dict.fromkeys(own)) for own in said], sums

    def _work_on_parts(
        self, model: Captioner, evaluator: Evaluator, clips: Sequence[Clip], with_losses: bool
    ) -> tuple[list[str], list[dict[str, float]]]:
        def work(indices: list[int]) -> tuple[dict[int, str], list[dict[str, float]]]:
            batch = sound_batch([clips[index].values for index in indices])
            sound, mask = model.encode(*(tensor.to(evaluator.device) for tensor in batch.values()))
            prefix = model.bridge(sound)
            names = [clips[index].name for index in indices]
            evaluator.check_finite(prefix.float().sum((1, 2)).cpu().numpy(), names)
            hypotheses = beam_search(model, prefix, mask, self.vocabulary, self.search)
            references = [clips[index].captions if with_losses else () for index in indices]
            sums = self._losses(model, prefix, mask, references, evaluator.halving)
            return dict(zip(indices, map(self.vocabulary.decode, hypotheses), strict=True)), sums

        self.check_room(model, clips)
        sizes, factor = (
            [clip.size for clip in clips],
            math.isqrt(batch_factor(evaluator.device)),
        )
        batches = batches_by_size(sizes, factor * CLIPS_AT_ONCE, factor * VALUES_AT_ONCE)
        results = evaluator.map_batches(work, batches)
        hypotheses = {index: text for texts, _ in results for index, text in texts.items()}
        return [hypotheses[at] for at in range(len(clips))], [
            s for _, sums in results for s in sums
        ]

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
            rows = [pairs[at][0] for at in run]
            encoded = [self.vocabulary.encode(pairs[at][1]) for at in run]
            text = teacher_forced(self.vocabulary, encoded)
            tokens, targets = text["tokens"].to(mask.device), text["targets"].to(mask.device)
            logits = model.decode(prefix[rows], mask[rows], tokens)
            parts = token_losses(logits, targets, self.smoothing)
            parts["tokens"] = (targets != IGNORED).sum()
            return {name: value.item() for name, value in parts.items()}

        runs = chunks(len(pairs), CAPTIONS_AT_ONCE * math.isqrt(batch_factor(mask.device)))
        return [sums for run in runs for sums in halving.apply(loss_sums, run)]


@dataclass(frozen=True)
class AudioSample:
    file: File
    suffix: ClassVar[str] = ".wav"

    def render(self) -> bytes:
        wave = decode_audio(self.file.content(), PLAYING_RATE)
        return Sound(wave[: 30 * PLAYING_RATE], PLAYING_RATE).render()


def _samples(pairs: Sequence[tuple[Clip, str]]) -> dict[str, Sample]:
    """Make a table of captions. The clips with audio come first, from all over the data."""
    played = list(range(0, len(pairs), -(-len(pairs) // CLIPS_PLAYED)))
    listed = dict.fromkeys([*played, *range(0, len(pairs), -(-len(pairs) // CLIPS_LISTED))])
    samples: dict[str, Sample] = {}
    rows = []
    for number, (clip, text) in enumerate((pairs[at] for at in listed), start=1):
        audio = ""
        if number <= len(played):
            audio = f"clip-{number}.wav"
            samples[f"clip-{number}"] = AudioSample(clip.file)
        rows.append((audio, clip.name, text, " | ".join(clip.captions)))
    return samples | {"captions": Table(("audio", "file_name", "caption", "references"), rows)}
