"""Writing captions by beam search, for use and for evaluation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from common.audio.energy import silent_level
from common.audio.files import decode_audio
from common.core.batches import batches_by_size, chunks
from common.core.devices import Halving, batch_factor
from common.core.errors import UserError
from common.core.evaluation import Evaluator, Report
from common.core.samples import Sample, Sound, Table
from common.data.files.listing import File
from common.methods.captioning.data import Clip, sound_batch
from common.methods.captioning.losses import token_losses
from common.methods.captioning.metrics import SentenceSimilarity, caption_metrics
from common.methods.captioning.model import Captioner
from common.methods.captioning.vocabulary import IGNORED, Vocabulary, split_words, teacher_forced

# Beam search over a batch of clips, with a key-value cache. One beam is greedy search.

NO_TOKEN = -1


@dataclass(frozen=True)
class Search:
    """The settings of a beam search."""

    beams: int
    max_tokens: int
    no_repeat: int
    """No run of this many tokens occurs twice. 0 allows any."""
    length_penalty: float = 1.0
    """A caption's log-probability is divided by its length to this power."""


def shortest_unrepeated(captions: Sequence[Sequence[int]]) -> int:
    """Return the least `no_repeat`, from 3 up, that forbids at most 1 % of these captions."""

    def repeats(caption: Sequence[int], size: int) -> bool:
        runs = [tuple(caption[i : i + size]) for i in range(len(caption) - size + 1)]
        return len(set(runs)) < len(runs)

    size = 3
    while sum(repeats(caption, size) for caption in captions) > len(captions) / 100:
        size += 1
    return size


def beam_search(
    model: Captioner, prefix: Tensor, mask: Tensor, vocabulary: Vocabulary, search: Search
) -> list[list[int]]:
    """Return each clip's best caption. A clip drops out once no open beam can beat that.

    The host reads the device once a token, to learn how many clips are still open.
    """
    device = prefix.device
    end = vocabulary.end
    cache = model.decoder.new_cache()
    clips = torch.arange(len(prefix), device=device)
    best = torch.full((len(clips), search.max_tokens), NO_TOKEN, device=device)
    best_scores = torch.full((len(clips),), -torch.inf, device=device)
    scores = torch.zeros(len(clips), 1, device=device)  # (open clips, beams)
    tokens = torch.full((len(clips), 1), vocabulary.start, device=device)  # a row for each beam
    suppressed = torch.tensor(list(vocabulary.suppressed_tokens), dtype=torch.long).to(device)
    logits = model.decode(prefix, mask, tokens, cache)
    for length in range(1, search.max_tokens + 2):
        log_probs = logits[:, -1].float().log_softmax(1).nan_to_num(nan=-1e9)
        log_probs.index_fill_(1, suppressed, -torch.inf)
        _forbid_repeats(log_probs, tokens[:, 1:], search.no_repeat)
        totals = scores[..., None] + log_probs.unflatten(0, scores.shape)
        ended, ender = totals[..., end].max(1)
        totals[..., end] = -torch.inf
        width, size = totals.shape[1:]
        scores, picks = totals.flatten(1).topk(min(search.beams, width * size))
        first_rows = torch.arange(len(clips), device=device) * width

        # An ending competes for a beam like any other token, but no caption is empty.
        is_last = length > search.max_tokens
        scale = length**search.length_penalty
        competes = ((ended >= scores[:, -1]) & (length > 1)) | is_last
        better = competes & (ended / scale > best_scores[clips])
        best_scores[clips] = torch.where(better, ended / scale, best_scores[clips])
        padding = 0, search.max_tokens - (length - 1)
        winners = F.pad(tokens[first_rows + ender, 1:], padding, value=NO_TOKEN)
        best[clips] = torch.where(better[:, None], winners, best[clips])

        is_open = scores[:, 0] / scale > best_scores[clips]
        if is_last or not (count := int(is_open.sum())):
            break
        kept = is_open.int().argsort(descending=True, stable=True)[:count]
        rows = (first_rows[:, None] + picks // size)[kept].flatten()
        clips = clips[kept]
        scores = scores[kept]
        mask = mask[rows]
        tokens = torch.cat([tokens[rows], (picks % size)[kept].view(-1, 1)], dim=1)
        cache.reorder_cache(rows)
        logits = model.decode_step(mask, tokens, cache)
    return [[token for token in row if token != NO_TOKEN] for row in best.tolist()]


def _forbid_repeats(log_probs: Tensor, hypotheses: Tensor, size: int) -> None:
    if 0 < size <= hypotheses.shape[1]:
        runs = hypotheses.unfold(1, size, 1)  # (rows, runs, size)
        begun = hypotheses[:, None, hypotheses.shape[1] - size + 1 :]
        repeats = (runs[..., :-1] == begun).all(2)
        ceilings = torch.where(repeats, -torch.inf, torch.inf).to(log_probs.dtype)
        log_probs.scatter_reduce_(1, runs[..., -1], ceilings, "amin")


# Captioning many clips, and the metrics and samples that say how good the captions are.

CLIP_BATCH_SIZE = 16
CAPTION_BATCH_SIZE = 16
VALUE_BATCH_SIZE = 1 << 21
CLIPS_LISTED = 100
CLIPS_PLAYED = 6
PLAYING_RATE = 16_000


@dataclass(frozen=True)
class CaptionWriter:
    """Writes captions for clips, and scores them against the references."""

    vocabulary: Vocabulary
    search: Search
    max_frames: int
    """A longer clip is captioned in parts."""
    smoothing: float
    similarity: SentenceSimilarity | None = None

    def check_room(self, model: Captioner, clips: Sequence[Clip]) -> None:
        """Refuse a clip whose sound and text together are more than the decoder can read."""
        encoder = model.encoder
        longest = model.decoder.longest
        if longest == math.inf:
            return
        for clip in clips:
            heard = min(clip.length, self.max_frames)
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
        """Return a caption for each clip."""
        return self._work(model, evaluator, clips, with_losses=False)[0]

    def evaluate(self, model: Captioner, evaluator: Evaluator, clips: Sequence[Clip]) -> Report:
        """Caption the clips, and score that against their references."""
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
        parts = [clip.parts(self.max_frames) for clip in clips]
        texts, sums = self._work_on_parts(model, evaluator, list(chain(*parts)), with_losses)
        silence = silent_level(model.encoder.spectrogram)
        in_turn = iter(texts)
        said = (
            [
                text
                for part, text in zip(clip_parts, in_turn, strict=False)
                if part.values.max() > silence
            ]
            for clip_parts in parts
        )
        return ["; ".join(dict.fromkeys(texts)) for texts in said], sums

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
        sizes = [clip.size for clip in clips]
        factor = math.isqrt(batch_factor(evaluator.device))
        batches = batches_by_size(sizes, factor * CLIP_BATCH_SIZE, factor * VALUE_BATCH_SIZE)
        results = evaluator.map_batches(work, batches)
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


@dataclass(frozen=True)
class AudioSample:
    """A recording to listen to beside its caption."""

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
    for number, (clip, text) in enumerate((pairs[i] for i in listed), start=1):
        audio = ""
        if number <= len(played):
            audio = f"clip-{number}.wav"
            samples[f"clip-{number}"] = AudioSample(clip.file)
        rows.append((audio, clip.name, text, " | ".join(clip.captions)))
    return samples | {"captions": Table(("audio", "file_name", "caption", "references"), rows)}
