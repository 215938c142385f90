# The panels of `lockstep dashboard`. A line is a panel, and metrics in brackets share one.
# `test` has bars, for the figures that are taken once at the end.
# `samples` holds pictures and sounds, and the `tables` are shown with them.
every recipe:
  speed:
    - train/examples_per_second
    - train/data_wait
  health:
    - train/grad_norm
    - train/skipped_steps
    - train/lr

vae:
  quality:
    - [val/target_speaker_accuracy, val/source_speaker_accuracy, val/real_speaker_accuracy]
    - [val/words_accuracy, val/real_words_accuracy]
    - [val/content_speaker_accuracy, val/chance_speaker_accuracy]
  test:
    - [test/target_speaker_accuracy, test/source_speaker_accuracy]
    - [test/word_errors, test/speaker_similarity]
  losses:
    - [train/loss, val/loss]
    - [train/reconstruction, val/reconstruction]
    - [train/kl, val/kl]
    - [train/spread, val/spread]
    - [train/pitch, val/pitch]
    - train/adversary
  samples:
    - samples/spectrograms
    - [samples/source, samples/target, samples/conversion]
    - samples/reconstruction
  health:
    - train/kl_weight

moco:
  quality:
    - val/knn_accuracy
    - [train/positive_first, val/positive_first]
  test:
    - [test/knn_accuracy, test/linear_accuracy]
  losses:
    - [train/loss, val/loss]
  samples:
    - samples/views
    - samples/neighbours
  health:
    - [train/spread, val/spread, val/feature_spread]

retrieval:
  quality:
    - val/map_at_r
    - [val/recall_at_1, val/recall_at_2, val/recall_at_4, val/recall_at_8]
    - val/r_precision
  test:
    - [test/recall_at_1, test/map_at_r]
  losses:
    - train/loss
  samples:
    - samples/neighbours

classifier:
  quality:
    - [val/accuracy, val/balanced_accuracy, val/macro_f1]
    - val/auroc
    - [val/brier, val/calibration_error]
    - val/r2
    - [val/mae, val/rmse]
  test:
    - [test/accuracy, test/balanced_accuracy, test/macro_f1]
    - test/auroc
    - test/r2
    - [test/mae, test/rmse]
  losses:
    - train/loss
    - [val/log_loss, val/kl]
  samples:
    - samples/confusion
    - samples/predicted_against_true
    - samples/worst
    - samples/test-confusion
  tables:
    - samples/classes
    - samples/mistakes
    - samples/test-mistakes

captioning:
  quality:
    - val/cider_d
    - [val/bleu_1, val/bleu_4, val/rouge_l]
    - [train/token_accuracy, val/token_accuracy]
  test:
    - test/cider_d
    - [test/bleu_1, test/bleu_4, test/rouge_l]
  losses:
    - [train/loss, val/loss]
    - [train/cross_entropy, val/cross_entropy]
    - train/keywords
  tables:
    - samples/captions
