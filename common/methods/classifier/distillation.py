"""Knowledge distillation (Hinton et al. 2015): a trained classifier's soft labels as targets."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy
import torch
from torch import nn

from common.core.console import notice, quietly
from common.core.errors import UserError, first_few
from common.core.evaluation import Evaluator, Report
from common.data.examples import ExampleSet
from common.data.layout.targets import Target
from common.data.load import DataSplits
from common.data.reading import Reading, ReadingFlags, reading_like_run
from common.encoding.modality import Modality
from common.methods.classifier.evaluation import predict_probabilities, score_predictions
from common.methods.classifier.labels import LabelScheme
from common.methods.classifier.novelty import stratified_group_folds
from common.methods.classifier.settings import InputSettings
from common.methods.classifier.splitting import leave_out_folds
from common.methods.classifier.targets import Targets

LABEL_SHARE = 0.5
"""Where an example has a label, its target is so much of that, and the rest the teacher's."""
FOLDS = 10
MAX_VALIDATED = 500


class Teacher:
    """The probabilities that `--teacher` gives each picture of a run, by its content."""

    def __init__(self, predictor: Any, config: InputSettings, reading: Reading) -> None:
        """`predictor` is the teacher's, as `load_predictor` gives it."""
        saved = predictor.exported
        self.digest = saved.digest
        self._probabilities: dict[str, np.ndarray] = {}
        sources = *config.data_sources, config.val_data, config.test_data, config.unlabelled_data
        flags = ReadingFlags(skip_bad_files=True, data_config=reading.options.data_config)
        options = predictor.reader_options(reading_like_run(flags, saved.config, saved.assets))
        for source in filter(None, sources):
            with quietly():  # the student has reported how the data is read
                examples = predictor.modality.read_all(
                    source, replace(options, class_target=Target())
                )
            logits, _ = predictor.cached_logits(examples)
            probabilities = predictor.scheme.probabilities(logits).numpy()
            self._probabilities |= zip(examples.digests(), probabilities, strict=True)

    def probabilities(self, examples: ExampleSet) -> np.ndarray:
        """Return (examples, classes)."""
        if unread := [e.name for e in examples if e.digest not in self._probabilities]:
            raise UserError(f"--teacher cannot read {first_few(unread)}. Give data like its own.")
        return np.stack([self._probabilities[example.digest] for example in examples])

    def targets(self, train: ExampleSet, scheme: LabelScheme) -> Targets:
        """Return the soft labels, drawn towards any label that an example has."""
        shares = LABEL_SHARE * np.array([[bool(example.label)] for example in train])
        values = scipy.sparse.csr_array(
            shares * scheme.truth(train) + (1 - shares) * self.probabilities(train)
        )
        weights = torch.ones(len(train)), torch.ones(len(scheme.classes))
        return Targets(scheme.mode, values, *weights, None, values)

    def evaluate(
        self,
        modality: Modality,
        scheme: LabelScheme,
        model: nn.Module,
        evaluator: Evaluator,
        examples: ExampleSet,
    ) -> Report:
        """Say how closely the student follows and, given labels, what it loses to the teacher."""
        student = predict_probabilities(modality, scheme, model, evaluator, examples)
        teacher = self.probabilities(examples)
        labels = ([scheme.named(row) for row in rows] for rows in (student, teacher))
        agreement = float(np.mean(np.equal(*map(np.array, labels))))
        distance = float(np.square(student - teacher).sum(1).mean())
        metrics = {"agreement": agreement, "teacher_brier": distance}
        if not any(example.label for example in examples):
            return Report(
                metrics, remarks=[f"The student agrees with its teacher on {agreement:.1%}."]
            )
        report = score_predictions(modality, scheme, examples, student)
        name = "accuracy" if scheme.is_exclusive else "macro_f1"
        taught = score_predictions(modality, scheme, examples, teacher).metrics[name]
        remark = (
            f"The student's {name} is {report.metrics[name]:.3f}, and its teacher's {taught:.3f}: "
            f"it loses {100 * (taught - report.metrics[name]):.1f} points."
        )
        return report | Report(metrics | {f"teacher_{name}": taught}, remarks=[remark])


def hold_out_for_agreement(
    splits: DataSplits[ExampleSet], scheme: LabelScheme, config: InputSettings
) -> DataSplits[ExampleSet]:
    """Hold out pictures without their labels, which the teacher may have learned.

    Where most have no label, only those are held out.
    """
    train = splits.train
    folds = leave_out_folds(train, scheme, config)
    is_labelled = np.array([bool(example.label) for example in train])
    count = max(FOLDS, len(train) // MAX_VALIDATED)
    is_held = stratified_group_folds(folds, scheme.strata(train), count) == 0
    if 2 * is_labelled.sum() < len(train):
        is_held &= ~np.isin(folds, folds[is_labelled])
    if is_held.all() or not is_held.any():
        return splits
    val = ExampleSet(replace(train[index], label={}) for index in np.flatnonzero(is_held))
    notice(f"val: {len(val):,} pictures, on which the student is compared with its teacher")
    return replace(splits, train=train.take(np.flatnonzero(~is_held).tolist()), val=val)
