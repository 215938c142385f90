"""How well anomaly scores tell faults from normal examples."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from common.core.evaluation import Report
from common.core.samples import Sample, new_figure, to_png
from common.data.examples import ExampleSet
from common.encoding.modality import Modality
from common.methods.classifier import headlines
from common.methods.classifier.labels import LabelScheme
from common.methods.classifier.mistakes import MISTAKES_LISTED, table_of_mistakes

MISTAKES_SHOWN = 8


def score_anomalies(
    modality: Modality, scheme: LabelScheme, examples: ExampleSet, scores: np.ndarray
) -> Report:
    """Return the rates at the threshold and, where there are both kinds, the AUROC."""
    from sklearn.metrics import average_precision_score, roc_auc_score

    is_anomaly = scheme.truth(examples)
    is_flagged = scores > 0
    metrics = {}
    if 0 < is_anomaly.sum() < len(examples):
        metrics["auroc"] = float(roc_auc_score(is_anomaly, scores))
        metrics["average_precision"] = float(average_precision_score(is_anomaly, scores))
        metrics["f1"] = 2 * (is_anomaly & is_flagged).sum() / (is_anomaly.sum() + is_flagged.sum())
    for name, rows in (("detection_rate", is_anomaly), ("false_alarm_rate", ~is_anomaly)):
        if rows.any():
            metrics[name] = float(is_flagged[rows].mean())
    by_error = np.argsort(-np.abs(scores), kind="stable")
    wrong = by_error[(is_flagged != is_anomaly)[by_error]][:MISTAKES_LISTED].tolist()
    mistakes = [
        (examples[i].title, "missed" if is_anomaly[i] else "false alarm", float(scores[i]))
        for i in wrong
    ]
    samples: dict[str, Sample] = {
        "scores": ScoreHistogram(scores[~is_anomaly], scores[is_anomaly]),
        **table_of_mistakes(
            modality, examples.take(wrong), ("name", "mistake", "anomaly_score"), mistakes
        ),
    }
    if titles := [f"{kind}, at {score:.1f} ({name})" for name, kind, score in mistakes]:
        samples["worst"] = modality.show(
            examples.take(wrong[:MISTAKES_SHOWN]), titles[:MISTAKES_SHOWN]
        )
    headline = headlines.of_anomalies(examples, is_anomaly, scores)
    return Report({name: float(value) for name, value in metrics.items()}, samples, (), headline)


@dataclass(frozen=True)
class ScoreHistogram:
    """The anomaly scores of normal examples and of any faults, with the threshold."""

    normal: np.ndarray
    anomalies: np.ndarray
    title: str = "Above 0, an example is unknown"
    suffix: ClassVar[str] = ".png"

    def render(self) -> bytes:
        figure = new_figure(8, 4)
        axes = figure.add_subplot(xlabel="anomaly_score", ylabel="examples", title=self.title)
        edges = np.histogram_bin_edges(np.r_[self.normal, self.anomalies, 0], 40).tolist()
        for name, scores in (("normal", self.normal), ("anomalies", self.anomalies)):
            if len(scores):
                axes.hist(scores, edges, alpha=0.6, label=f"{len(scores):,} {name}")
        axes.axvline(0, color="black", linewidth=1)
        axes.legend()
        return to_png(figure)
