"""The linear probe: ridge regression on frozen features, and the steps that improve on it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from common.core.batches import TensorDict, chunks
from common.core.console import notice
from common.core.devices import batch_factor, device_of, full_precision, solving_device
from common.core.evaluation import Evaluator, evaluating
from common.core.progress import progress
from common.data.cache.features import FrozenFeatures
from common.data.examples import ExampleSet
from common.encoding.modality import Modality
from common.methods.classifier.class_names import (
    ONE_SHOT_SHARE,
    NameScores,
    embed_classes,
    name_scores,
    scale_of_names,
    self_trained_on_names,
    share_of_names,
)
from common.methods.classifier.data import ClassifierData
from common.methods.classifier.label_noise import SCALES, LabelNoise
from common.methods.classifier.labels import LabelScheme
from common.methods.classifier.model import Blend
from common.methods.classifier.novelty import subsampled
from common.methods.classifier.probe_plan import ProbePlan
from common.methods.classifier.self_training import self_trained
from common.methods.classifier.splitting import leave_out_folds
from common.models.ridge import (
    MAX_FEATURES,
    Ridge,
    RidgeSolver,
    RidgeSums,
    prior_shifts,
    solve_masked,
)
from common.vision.text import text_columns_of

# A head for one example of each class, where no example can be left out to guide or calibrate it.
#
# A ridge head on augmented views tells look-alikes apart, but leans on details that another camera
# or background changes. So it is averaged with the cosine to each class's prototype (Snell et al.
# 2017) in the encoder's own summary of a picture.

PROTOTYPE_SHARE = 0.55
SHARE_OF_AN_OUTPUT = 0.8
"""A pooled output, such as SigLIP's, was trained to be compared by its cosine."""


def with_prototypes(
    ridge: Ridge, features: Tensor, sizes: Mapping[str, int], targets: Tensor
) -> Ridge:
    """Average the head with one of prototypes. `features` has each view's rows in turn.

    A training example then scores about 1 more for its own class than for the others.
    """
    targets = targets.to(features).repeat(len(features) // len(targets), 1)

    def with_unit_margin(weight: Tensor) -> Tensor:
        scores = (features - ridge.mean) @ weight.T
        return weight / ((scores * targets).sum(1) - scores.mean(1)).mean().clamp(min=1e-12)

    weight = with_unit_margin(ridge.weight)
    bias = torch.zeros_like(ridge.bias)
    outputs = [name for name in sizes if name.endswith("output")]
    if summaries := outputs or [name for name in sizes if name.endswith("/class")]:
        groups = torch.arange(features.shape[1]).split(list(sizes.values()))
        columns = groups[list(sizes).index(summaries[-1])]
        origin = ridge.mean[columns] / 2  # other photographs share little of these ones' mean
        prototypes = torch.zeros_like(weight)
        prototypes[:, columns] = F.normalize(targets.T @ (features[:, columns] - origin))
        share = SHARE_OF_AN_OUTPUT if outputs else PROTOTYPE_SHARE
        prototypes = share * with_unit_margin(prototypes)
        weight = (1 - share) * weight + prototypes
        bias = (prototypes[:, columns] @ origin).to(bias)
    return replace(ridge, weight=weight, bias=bias - bias.mean())


def assumed_scores(targets: Tensor, smoothed: Tensor) -> Tensor:
    """Return stand-ins for leave-one-out scores, on which calibration ends at `assumed_scale`."""
    margin = math.log(float(smoothed.max()) / max(float(smoothed.min()), 1e-4))
    return targets.double() * margin / assumed_scale(targets.shape[1])


def assumed_scale(classes: int) -> float:
    """Return what makes logits of such a head's scores.

    It was measured on products, satellite images and CIFAR-10.
    """
    return 4 + 2.2 * math.log(classes)


# The linear probe: ridge regression on frozen features, and the steps that improve on it.

PRIORS = {"share": 2.0, "place": 0.5, "run": 0.5, "match": 2.0, "quantiles": 0.5}
"""How far a kind of feature is trusted before the data has spoken, where that is not 1."""
MAX_COPIED = 1 << 27
"""More features are solved in place, to save their memory."""
SUMMING_BATCH_SIZE = 32
BatchLoss = Callable[[Tensor, dict[str, Tensor]], Tensor]
"""(logits, batch) -> the script's loss."""


@dataclass
class ProbeFeatures:
    """What a linear probe is solved on."""

    train: Tensor
    """(views x examples, features): the plain examples, and then each augmented view of them."""
    targets: Tensor
    """(examples, outputs)."""
    folds: np.ndarray
    """A number that the examples share which are left out together."""
    group_sizes: Mapping[str, int]
    device: torch.device
    """Where to solve."""
    known: Tensor | None = None
    """(examples, outputs): which targets are filled in, where some are not."""
    unlabelled: Tensor | None = None
    """(examples, features) of `--unlabelled-data`."""
    is_one_shot: bool = False
    """Whether most classes have one example. One view of all is then left out at a time."""
    is_sample: bool = False
    """Whether the head is afterwards solved again, on more examples than these."""
    names: NameScores | None = None
    """The classes' names as a zero-shot classifier, where the backbone has a text tower."""
    is_zero_shot: bool = False
    """Whether the names must stand in for labels. The targets of most examples are then zeros."""

    @classmethod
    def of(
        cls,
        model: Blend,
        modality: Modality,
        examples: ExampleSet,
        features: Tensor,
        targets: Tensor,
        folds: np.ndarray,
        known: Tensor | None,
    ) -> "ProbeFeatures":
        """Put the features of `items` together with the model's names for their groups."""
        values = modality.batch(examples.take([0]), None)["values"]
        with evaluating(model):
            groups = model.encoder.groups(values.to(device_of(model.encoder)))
        sizes = {name: group.shape[1] for name, group in groups.items()}
        return cls(features, targets, folds, sizes, solving_device(device_of(model.encoder)), known)


class LinearProbe:
    """Ridge regression with a squared error. Each method is a step that changes its solution.

    The penalty and each layer's weight are chosen on the training data, in closed form.
    """

    def __init__(self, features: ProbeFeatures, targets: Tensor) -> None:
        self.features = features
        self.targets = targets
        self._views = len(features.train) // len(targets)
        self._find_noise: Callable[[Tensor], LabelNoise | None] = lambda _: None
        self._solver: RidgeSolver | None = None
        self._ridge: Ridge | None = None
        if not features.is_zero_shot:
            self._start_solving(targets)

    def _start_solving(self, targets: Tensor) -> None:
        features = self.features
        device = features.device
        values = features.train.to(device)
        is_reused = features.is_one_shot or features.unlabelled is not None
        if is_reused or values.numel() <= MAX_COPIED:
            values = values.clone()
        else:
            del features.train
        folds = torch.from_numpy(np.unique(features.folds, return_inverse=True)[1])
        folds = folds.repeat(self._views).to(device)
        if features.is_one_shot and self._views > 1:
            folds = torch.arange(self._views, device=device).repeat_interleave(len(targets))
        if (known := features.known) is not None:  # so that an empty cell moves no mean
            targets = torch.where(known, targets, targets.sum(0) / known.sum(0).clamp(min=1))
        sizes = list(features.group_sizes.values())
        priors = [PRIORS.get(name.rpartition("/")[2], 1.0) for name in features.group_sizes]
        problem = values, sizes, priors, self._for_each_view(targets), folds
        with full_precision(device):
            if known is None:
                self._solver = RidgeSolver(*problem)
            else:
                self._take(solve_masked(*problem, self._for_each_view(known)))

    def _for_each_view(self, rows: Tensor) -> Tensor:
        return rows.repeat(self._views, 1).to(self.features.device)

    def _of_plain_examples(self, scores: Tensor) -> Tensor:
        return scores[: len(self.targets)].nan_to_num(0, 0, 0).cpu()

    def _take(self, ridge: Ridge) -> None:
        self._solver = None
        self._ridge = replace(ridge, loo_scores=self._of_plain_examples(ridge.loo_scores)).cpu()
        sizes = self.features.group_sizes
        heaviest = sorted(zip(ridge.shares, sizes, strict=True), reverse=True)[:3]
        shares = ", ".join(f"{name} ({share:.0%})" for share, name in heaviest)
        notice(
            f"Solved a ridge head on {sum(sizes.values()):,} features of {len(self.targets):,} "
            f"examples. It leans most on {shares}."
        )

    @property
    def ridge(self) -> Ridge:
        """The solution so far, with each example's leave-one-out scores as `loo_scores`."""
        if self._solver:
            with full_precision(self.features.device):
                self._take(self._solver.solve())
        assert self._ridge
        return self._ridge

    def correct_label_noise(self, data: ClassifierData) -> None:
        """Where many labels look wrong, fit each true class's posterior in their place.

        It comes before the other steps.
        """
        if not data.scheme.has_one_true_class or self.features.is_one_shot:
            return
        assert data.plan and self._solver, "correct_label_noise is a probe's first step"
        votes = data.targets.votes_at(data.plan.rows)

        def find_noise(scores: Tensor) -> LabelNoise | None:
            noise = LabelNoise.of(scores, votes)
            return noise if data.scheme.are_votes or noise.is_evident else None

        self._find_noise = find_noise
        scores = self._of_plain_examples(self._solver.loo_scores)
        if not self.features.is_sample and (noise := find_noise(scores)):
            with full_precision(self.features.device):
                self._solver.retarget(self._for_each_view(noise.logits(scores, votes).softmax(1)))

    def add_prototypes(self) -> None:
        """Average the head with the cosine to each class's mean."""
        features = self.features
        self._ridge = with_prototypes(
            self.ridge, features.train, features.group_sizes, self.targets
        )

    def add_names(self, labels: str) -> None:
        """Add the scores of the classes' names, as far as the labels bear them out.

        `labels` is the kind of label.
        """
        features = self.features
        names = features.names
        assert names
        ridge = self.ridge
        scores = (names.scores - ridge.mean[names.columns] @ names.weight.T).double()
        if features.is_one_shot:  # the names have seen no label, so all examples test them
            share = ONE_SHOT_SHARE * scale_of_names(scores, self.targets)
            share /= assumed_scale(scores.shape[1])
        else:
            held_out = ridge.loo_scores + prior_shifts(
                self.targets, torch.from_numpy(features.folds)
            )
            share = share_of_names(held_out, scores, self.targets, labels != "multi")
        weight = ridge.weight.clone()
        weight[:, names.columns] += share * names.weight
        self._ridge = replace(ridge, weight=weight, loo_scores=ridge.loo_scores + share * scores)
        outcome = "add to the head" if share else "bring no clear gain, so they are left out"
        notice(f"The classes' names {outcome}.")

    def learn_from_names(self) -> None:
        """Take the head from the classes' names and any labels, and self-train it on the pool."""
        features = self.features
        assert features.names
        plain = features.train[: len(self.targets)]
        ridge = self_trained_on_names(plain, features.group_sizes, features.names, self.targets)
        scale = assumed_scale(self.targets.shape[1])
        self._ridge = replace(ridge, weight=ridge.weight / scale, bias=ridge.bias / scale)

    def self_train(self, unlabelled: Tensor, labels: str) -> None:
        """Learn from pseudo-labels too, as far as that lowers the leave-one-out error.

        The features are overwritten. `labels` is the kind of label.
        """
        before = self.ridge
        self._ridge, share = self_trained(
            before, self.features.train, unlabelled, self.targets, self.features.folds, labels
        )
        errors = [(r.loo_scores - self.targets).square().sum() for r in (before, self._ridge)]
        if share:
            gain = 1 - float(errors[1] / errors[0])
            notice(f"The unlabelled examples lower the held-out error by {gain:.0%}.")
        else:
            notice("The unlabelled examples bring no clear gain, so the head is left as it was.")

    @torch.no_grad()
    def set_head(self, model: Any, data: ClassifierData, loss: BatchLoss) -> None:
        """Give the model this head, at the temperature that has the lowest leave-one-out `loss`."""
        assert data.plan
        ridge = self.ridge
        scheme = data.scheme
        known = self.features.known
        model.head.assign(ridge.mean, ridge.weight, ridge.bias)
        model.held_out.copy_(ridge.loo_scores)
        noise = self._find_noise(model.held_out) if hasattr(model, "trust") else None
        batch = data.targets.batch(data.plan.rows, data.smoothing)
        if self.features.is_one_shot:
            stand_ins = data.targets.batch(data.plan.rows)["targets"]
            model.held_out.copy_(assumed_scores(stand_ins, batch["targets"]))
        elif scheme.mode != "regression":
            bias = ridge.bias.to(self.targets)
            targets = self.targets if known is None else torch.where(known, self.targets, bias)
            model.held_out += prior_shifts(targets, torch.from_numpy(self.features.folds))
        _set_temperature(model, scheme, batch, loss, [noise.scale] if noise else SCALES)
        if model.network and not data.config.init_from:  # so that step 0 is the probe alone
            for parameter in model.network.head.parameters():
                nn.init.zeros_(parameter)
        if noise:
            model.trust.copy_(noise.trust)
            if model.noise:
                model.noise.chances.copy_(noise.noise_probabilities)
            notice(
                f"About {noise.rate:.0%} of the labels look like noise, so each is weighed "
                "against what the model sees. `audit` lists the likeliest errors, and "
                "--no-doubt-labels takes all as they are."
            )


def _set_temperature(
    model: Blend, scheme: LabelScheme, batch: TensorDict, loss: BatchLoss, scales: Sequence[float]
) -> None:
    """Take the scale whose leave-one-out logits have the lowest loss. A network counts half."""
    scale = 1.0
    if scheme.mode != "regression":
        middle = 0.5 if scheme.mode == "multi" else 0.0
        shift = batch["class_weights"].clamp(min=1e-6).log()
        scale = min(scales, key=lambda s: float(loss(s * (model.held_out - middle) + shift, batch)))
        model.mixer.bias.copy_(shift - scale * middle)
    model.mixer.log_scales.fill_(math.log(0.5))
    model.mixer.log_scales.view(2 if model.network else 1, -1)[0] = math.log(scale)


def on_frozen_features(
    data: ClassifierData, model: Any, fit_probe: Callable[[ProbeFeatures], LinearProbe]
) -> Callable[[Evaluator], None] | None:
    """Return a task's `start`: all processes encode, and the main one calls `fit_probe`.

    Of more examples than one solve holds it gets a sample. The head is then solved again on all
    their labels, with that sample's scales and penalty. In the mode `gradient` there is no start.
    """
    return partial(_start, data, data.plan, model, fit_probe) if data.plan else None


def _start(
    data: ClassifierData,
    plan: ProbePlan,
    model: Blend,
    fit_probe: Callable[[ProbeFeatures], LinearProbe],
    evaluator: Evaluator,
) -> None:
    config = data.config
    modality = data.modality
    examples = data.train.take(plan.rows)
    for name, part in model.named_children():
        if name in ("encoder", "novelty"):  # the head is set on the CPU
            part.to(evaluator.device, non_blocking=True)
    encoder = modality.frozen_encoder(model.encoder)
    values = FrozenFeatures(encoder, examples, config.views if encoder.is_cached else 0).gather(
        evaluator
    )
    unlabelled = None
    if data.unlabelled:
        modality.check(data.unlabelled)
        unlabelled = FrozenFeatures(encoder, data.unlabelled).gather(evaluator)

    embedded = None
    if data.text_model:
        embedded = embed_classes(data.text_model, data.scheme.classes, data.descriptions, evaluator)

    def solve() -> Ridge | None:
        folds = leave_out_folds(examples, data.scheme, config)
        if (novelty := getattr(model, "novelty", None)) and config.mode != "finetune":
            novelty.fit(subsampled(values[: len(examples)]), data.scheme.strata(examples), folds)
        targets = data.targets.batch(plan.rows)["targets"]
        known = data.targets.known_at(plan.rows)
        features = ProbeFeatures.of(model, modality, examples, values, targets, folds, known)
        features.unlabelled = unlabelled
        features.is_one_shot = plan.is_one_shot
        has_more = config.effort != "quick" and len(examples) < len(data.train)
        has_more &= not data.is_zero_shot
        can_sum = known is None and unlabelled is None and values.shape[1] <= MAX_FEATURES
        features.is_sample = has_more and can_sum and encoder.is_cached
        features.is_zero_shot = data.is_zero_shot
        if data.is_zero_shot:
            features.targets = torch.from_numpy(data.scheme.truth(examples)).to(targets)
        if embedded is not None and not features.is_sample and known is None:
            columns = text_columns_of(model.encoder)
            features.names = name_scores(embedded, values[: len(examples)], columns)
        probe = fit_probe(features)
        return probe.ridge if features.is_sample else None

    if sample := evaluator.once(solve):
        _solve_on_all(data, model, sample, evaluator)


def _solve_on_all(data: ClassifierData, model: Blend, sample: Ridge, evaluator: Evaluator) -> None:
    """Encode each example once and keep no features. The `sample` gives the scales and penalty."""
    assert sample.factors is not None
    examples = data.train
    device = evaluator.device
    stream = examples.streamed
    sums = RidgeSums(sample.mean, sample.factors, sample.bias, solving_device(device))
    order = stream.blocks.argsort(kind="stable") if stream else np.arange(len(examples))
    size = SUMMING_BATCH_SIZE * batch_factor(device)
    done = 0
    encoder = FrozenFeatures(data.modality.frozen_encoder(model.encoder), examples)

    def tell(count: int) -> None:
        nonlocal done
        done = min(len(examples), done + count * evaluator.process_count)
        show(done, "")

    def add(run: range) -> None:
        rows = order[run.start : run.stop].tolist()
        if stream:
            stream.fetch_ahead(order[run.start : run.stop + 4 * size])
            rows = list(filter(stream.is_usable, rows))
        if rows:
            features = torch.from_numpy(np.stack(encode(rows)))
            sums.add(features, data.targets.batch(rows)["targets"])

    runs = chunks(len(examples), size)
    plan = [order[run.start : run.stop].tolist() for run in evaluator.own_share(runs)]
    with (
        evaluating(model),
        encoder.encoding(plan, device, tell) as encode,
        progress("Summing", len(examples), transient=True) as show,
    ):
        evaluator.each(add, runs)
    evaluator.add_up(sums.products)

    def solve() -> None:
        model.head.load_state_dict(sums.solve(sample.penalty))
        notice(f"Solved it again on all {len(examples):,} examples.")

    evaluator.once(solve)
