"""The names of earlier releases, and the import hook that keeps them working.

Nothing in Lockstep uses these names, and mypy does not see them. When you move or rename something
public, add a line here: `tests/test_released_names.py` fails until you do.
"""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import CodeType, MethodType, ModuleType
from typing import Any

MODULES = {
    "common.actors": "common.distributed.actors",
    "common.artifacts": "common.run.artifacts",
    "common.augmentation": "common.vision.augmentation",
    "common.batches": "common.core.batches",
    "common.captions.clips": "common.methods.captioning.dataset",
    "common.captions.judging": "common.methods.captioning.evaluation",
    "common.captions.losses": "common.methods.captioning.losses",
    "common.captions.memory": "common.legacy.caption_memory",
    "common.captions.scoring": "common.methods.captioning.scoring",
    "common.captions.search": "common.methods.captioning.beam_search",
    "common.captions.settings": "common.methods.captioning.settings",
    "common.captions.vocabulary": "common.methods.captioning.vocabulary",
    "common.catalogue": "common.commands.catalogue",
    "common.checkpoint": "common.run.checkpoint",
    "common.children": "common.distributed.forking",
    "common.classifying.judging": "common.methods.classifier.evaluation",
    "common.classifying.modalities": "common.methods.classifier.modalities",
    "common.classifying.settings": "common.methods.classifier.settings",
    "common.classifying.splitting": "common.methods.classifier.splitting",
    "common.classifying.targets": "common.methods.classifier.targets",
    "common.cli": "common.commands.recipe",
    "common.command": "common.commands.main",
    "common.config": "common.core.config",
    "common.config_layers": "common.run.config_layers",
    "common.console": "common.core.console",
    "common.csv_output": "common.core.csv_output",
    "common.curves": "common.run.curves",
    "common.data.audio": "common.audio.files",
    "common.data.captioned": "common.methods.captioning.layouts",
    "common.data.digits": "common.vision.demo",
    "common.data.features": "common.methods.vae.adain_features",
    "common.data.generated_sounds": "common.methods.captioning.demo",
    "common.data.generated_speech": "common.methods.vae.demo",
    "common.data.image_files": "common.vision.files",
    "common.data.images": "common.vision.dataset",
    "common.data.labelled": "common.methods.classifier.dataset",
    "common.data.plain_pickle": "common.methods.vae.plain_pickle",
    "common.data.series.generated": "common.methods.classifier.demo",
    "common.data.series.npz": "common.methods.classifier.series.npz",
    "common.data.series.reader": "common.methods.classifier.series.reader",
    "common.data.series.table": "common.methods.classifier.series.table",
    "common.data.series.text": "common.methods.classifier.series.text",
    "common.data.series.traces": "common.methods.classifier.series.traces",
    "common.data.simulator": "common.methods.moco.simulator",
    "common.data.speech": "common.methods.vae.dataset",
    "common.devices": "common.core.devices",
    "common.errors": "common.core.errors",
    "common.evaluation": "common.core.evaluation",
    "common.exact": "common.training.exact_gradients",
    "common.export": "common.run.export",
    "common.flags": "common.commands.flags",
    "common.glance": "common.commands.fast_help",
    "common.gradient_cache": "common.training.gradient_cache",
    "common.gradients": "common.training.gradients",
    "common.hardware": "common.distributed.accelerator",
    "common.history": "common.run.history",
    "common.inspection": "common.commands.inspection",
    "common.launcher": "common.core.environment",
    "common.launching": "common.commands.launch",
    "common.learner": "common.training.learner",
    "common.loader": "common.training.loader",
    "common.loop": "common.training.loop",
    "common.losses": "common.methods.vae.losses",
    "common.memory": "common.legacy.feature_cache",
    "common.metric_losses": "common.methods.retrieval.losses",
    "common.metrics.captions": "common.methods.captioning.metrics",
    "common.metrics.classification": "common.methods.classifier.metrics",
    "common.metrics.probes": "common.methods.moco.metrics",
    "common.metrics.retrieval": "common.methods.retrieval.metrics",
    "common.models.adain_vc": "common.methods.vae.model",
    "common.models.audio_encoders": "common.audio.encoders",
    "common.models.captioner": "common.methods.captioning.model",
    "common.models.embedder": "common.methods.retrieval.model",
    "common.models.feature_space": "common.methods.vae.feature_space",
    "common.models.hub_image_encoder": "common.vision.hub_encoder",
    "common.models.image_encoders": "common.vision.encoders",
    "common.models.moco": "common.methods.moco.model",
    "common.models.pitch": "common.audio.pitch",
    "common.models.series_encoders": "common.methods.classifier.series.encoders",
    "common.models.sound_encoder": "common.audio.small_encoder",
    "common.models.text_decoders": "common.methods.captioning.decoders",
    "common.neighbours": "common.vision.neighbours",
    "common.notebook": "common.inference",
    "common.optim": "common.training.optim",
    "common.pairs": "common.methods.retrieval.pairs",
    "common.pretrained": "common.models.pretrained",
    "common.processes": "common.distributed.processes",
    "common.profiling": "common.core.profiling",
    "common.randomness": "common.core.randomness",
    "common.recorder": "common.training.recorder",
    "common.recovery": "common.training.recovery",
    "common.rounds": "common.distributed.rounds",
    "common.run_folder": "common.run.folder",
    "common.running_statistics": "common.training.batchnorm",
    "common.samples": "common.core.samples",
    "common.sequence_augmentation": "common.audio.augmentation",
    "common.sharding": "common.distributed.fsdp",
    "common.spectrogram": "common.audio.spectrogram",
    "common.start": "common.training.start",
    "common.step": "common.training.step",
    "common.storage": "common.core.storage",
    "common.task": "common.training.task",
    "common.tools.compare": "common.commands.compare",
    "common.tools.configs": "common.commands.configs",
    "common.tools.dashboard": "common.commands.dashboard",
    "common.tools.doctor": "common.commands.doctor",
    "common.tools.new": "common.commands.new",
    "common.tools.probe": "common.commands.probe",
    "common.tracking": "common.run.tracking",
    "common.validation": "common.training.validation",
    "common.verify": "common.commands.verify",
    "common.vision.probing": "common.methods.moco.evaluation",
    "common.vision.search": "common.methods.retrieval.search",
    "common.vision.views": "common.methods.moco.views",
    "common.voice.conversion": "common.methods.vae.conversion",
    "common.voice.convert_files": "common.methods.vae.convert_files",
    "common.voice.judging": "common.methods.vae.evaluation",
    "common.voice.segments": "common.methods.vae.segments",
    "common.voice.settings": "common.methods.vae.settings",
    "common.voice.timbre": "common.methods.vae.timbre",
    "common.voice.vocoders": "common.audio.vocoders",
    "common.wandb_account": "common.run.wandb_account",
    "common.watchdog": "common.distributed.watchdog",
}
"""An earlier import path -> today's."""

NAMES = {
    "common.audio.augmentation": {
        "KNOTS": "common.methods.classifier.series.augmentation:KNOTS",
        "distort": "common.methods.classifier.series.augmentation:distort",
    },
    "common.audio.small_encoder": {
        "LEVEL": "MEAN",
        "SPREAD": "STD",
    },
    "common.commands.fast_help": {
        "glance": "answer_without_torch",
    },
    "common.commands.flags": {
        "canonical": "normalise_flags",
    },
    "common.core.batches": {
        "cut": "chunks",
        "of_like_size": "batches_by_size",
        "deal": "shard",
    },
    "common.core.csv_output": {
        "guarded": "escape_cell",
        "unguarded": "unescape_cell",
    },
    "common.core.devices": {
        "Carrier": "DeviceTransfer",
    },
    "common.core.environment": {
        "resume_command": "common.core.console:resume_command",
    },
    "common.core.errors": {
        "some": "first_few",
        "gist": "first_line",
    },
    "common.core.randomness": {
        "undisturbed": "preserved_random_state",
    },
    "common.core.storage": {
        "expanded": "expand_home",
    },
    "common.data.cache": {
        "cache_folder": "common.data.cache_folder:cache_folder",
        "digest_of": "common.data.cache_folder:digest_of",
        "decode_cached": "common.legacy.cache:decode_cached",
        "locked": "common.data.cache_folder:locked",
        "raise_for": "common.legacy.cache:raise_for",
    },
    "common.data.files": {
        "ZIP_ERRORS": "common.data.archives:ZIP_ERRORS",
        "ALWAYS_UNPACKED_BYTES": "common.data.archives:ALWAYS_UNPACKED_BYTES",
        "MOST_EXPANSION": "common.data.archives:MOST_EXPANSION",
        "LARGEST_MEMBER_BYTES": "common.data.archives:LARGEST_MEMBER_BYTES",
        "canonical": "normalise_path",
        "check_unpacked_size": "common.data.archives:check_unpacked_size",
    },
    "common.data.intake": {
        "MOST_LISTED": "common.data.reading:MOST_LISTED",
    },
    "common.data.numbers": {
        "split_table": "common.legacy.splits:split_table",
    },
    "common.data.overview": {
        "Listing": "common.data.reading:Listing",
        "extent": "describe_range",
    },
    "common.data.sources": {
        "METADATA_NAMES": "common.data.earlier_layout:METADATA_NAMES",
        "LABELS_NAMES": "common.data.earlier_layout:LABELS_NAMES",
        "missing": "common.data.opening:missing_path_message",
        "with_metadata": "common.data.earlier_layout:with_metadata",
        "into_splits": "common.data.earlier_layout:into_splits",
    },
    "common.data.tables": {
        "read_table": "common.data.dialect:read_table",
        "read_lines": "common.data.dialect:read_lines",
        "under_header": "common.data.dialect:under_header",
        "decode_text": "common.data.dialect:decode_text",
    },
    "common.distributed.accelerator": {
        "default_device": "common.core.devices:default_device",
    },
    "common.distributed.forking": {
        "deaf_to_stop_signals": "stop_signals_blocked",
        "die_with": "exit_with_parent",
    },
    "common.distributed.rounds": {
        "ActorConfig.start_actors": "common.distributed.rounds:start_actors",
    },
    "common.methods.captioning.dataset": {
        "ClipReader.splits": "common.legacy.splits:clip_splits",
    },
    "common.methods.captioning.evaluation": {
        "Writer": "CaptionWriter",
        "CaptionWriter.judge": "evaluate",
    },
    "common.methods.captioning.layouts": {
        "CAPTION_COLUMNS": "common.data.targets:CAPTION_COLUMNS",
        "TABLES": "common.legacy.constants:TABLES",
        "CLOTHO_SPLITS": "common.legacy.constants:CLOTHO_SPLITS",
        "caption_columns": "common.data.targets:caption_columns",
    },
    "common.methods.captioning.metrics": {
        "words": "split_words",
    },
    "common.methods.captioning.model": {
        "Captioner.listen": "encode",
        "Captioner.read": "decode",
        "Captioner.read_on": "decode_step",
    },
    "common.methods.captioning.settings": {
        "Assets": "common.methods.captioning.build:Assets",
        "CaptionerSettings.frozen": "common.methods.captioning.build:frozen_parts()",
        "CaptionerSettings.audio_encoder": "common.methods.captioning.build:make_audio_encoder",
        "CaptionerSettings.clip_reader": "common.methods.captioning.build:make_clip_reader",
        "CaptionerSettings.captioner": "common.methods.captioning.build:make_captioner",
        "CaptionerSettings.search": "common.methods.captioning.build:make_search",
    },
    "common.methods.captioning.vocabulary": {
        "Vocabulary.never_said": "suppressed_tokens",
        "Words.never_said": "suppressed_tokens",
        "Subwords.never_said": "suppressed_tokens",
    },
    "common.methods.classifier.evaluation": {
        "predicted": "predict_probabilities",
        "judge": "evaluate_classifier",
    },
    "common.methods.classifier.model": {
        "Classifier.encode_one": "common.legacy.classifier:encode_one",
    },
    "common.methods.classifier.series.npz": {
        "Named": "NamedArrays",
    },
    "common.methods.classifier.series.reader": {
        "READERS": "common.methods.classifier.series.contents:READERS",
    },
    "common.methods.classifier.series.table": {
        "NUMBERED": "common.methods.classifier.series.moments:NUMBERED",
    },
    "common.methods.classifier.series.traces": {
        "Hints": "common.methods.classifier.hints:Hints",
    },
    "common.methods.classifier.settings": {
        "InputSettings.hints": "common.methods.classifier.build:make_hints",
    },
    "common.methods.classifier.splitting": {
        "split": "common.legacy.splits:split",
    },
    "common.methods.classifier.targets": {
        "Scheme": "LabelScheme",
        "kl_divergence": "common.methods.classifier.losses:kl_divergence",
        "sigmoid_loss": "common.methods.classifier.losses:sigmoid_loss",
    },
    "common.methods.moco.model": {
        "MoCo.follow": "momentum_update",
    },
    "common.methods.moco.views": {
        "Source": "ViewSource",
    },
    "common.methods.retrieval.losses": {
        "info_nce_logits": "common.methods.moco.losses:info_nce_logits",
        "spread": "common.methods.moco.losses:dispersion",
    },
    "common.methods.retrieval.model": {
        "Embedder.see": "encode",
        "Embedder.seen_size": "encoded_size",
    },
    "common.methods.retrieval.search": {
        "judge": "evaluate_retrieval",
        "unit_embeddings": "common.legacy.retrieval:unit_embeddings",
    },
    "common.methods.vae.dataset": {
        "SpeechReader.splits": "common.legacy.splits:speech_splits",
    },
    "common.methods.vae.evaluation": {
        "judge": "conversion_metrics",
        "listen": "conversion_samples",
    },
    "common.methods.vae.losses": {
        "spread_l1": "global_variance_l1",
    },
    "common.methods.vae.segments": {
        "padded": "pad_segment",
        "looped": "repeat_to_length",
    },
    "common.methods.vae.settings": {
        "SpeechSettings.starts": "common.methods.vae.build:indexed_segments",
        "SpeechSettings.features": "common.methods.vae.build:make_features()",
        "SpeechSettings.reader": "common.methods.vae.build:make_speech_reader()",
    },
    "common.methods.vae.timbre": {
        "Timbre.mean_and_spread": "mean_and_std",
    },
    "common.legacy.feature_cache": {
        "Encodings": "FeatureCache",
    },
    "common.models.masked": {
        "padded": "pad_batch",
        "unpadded": "unpad_batch",
        "zeroed": "zero_padding",
        "halved": "halve_mask",
        "summarised": "pool_over_time",
    },
    "common.run.artifacts": {
        "local": "local_path",
    },
    "common.training.gradient_cache": {
        "WholeBatch": "GradientCache",
    },
    "common.training.loader": {
        "Share": "LocalBatch",
        "Shares": "LocalBatches",
    },
    "common.training.loop": {
        "C": "common.training.fit:C",
        "fit": "common.training.fit:fit",
    },
    "common.training.start": {
        "EXACT_MICRO_BATCHES": "common.training.micro_batch:EXACT_MICRO_BATCHES",
        "asked_micro_batch_size": "common.training.micro_batch:asked_micro_batch_size",
    },
    "common.training.task": {
        "Named": "common.core.batches:TensorDict",
    },
    "common.vision.dataset": {
        "ImageReader.splits": "common.legacy.splits:image_splits",
    },
    "common.vision.settings": {
        "ImageSettings.augmentation": "common.vision.build:make_augmentation",
        "ImageSettings.image_encoder": "common.vision.build:make_image_encoder",
        "ImageSettings.image_reader": "common.vision.build:make_image_reader",
        "FreezingSettings.frozen": "common.vision.build:frozen_prefixes()",
    },
    "common.vision.sheets": {
        "spaced": "common.core.batches:evenly_spaced",
        "NOTE_WIDTH": "common.legacy.constants:NOTE_WIDTH",
    },
    "recipes.captioning": {
        "Data": "DataPath",
    },
    "recipes.classifier": {
        "Classifier": "common.methods.classifier.model:Classifier",
        "Data": "DataPath",
    },
    "recipes.moco": {
        "open_source": "load_data",
        "Data": "DataPath",
    },
    "recipes.retrieval": {
        "Data": "DataPath",
    },
}
"""Today's module -> an earlier name in it -> what stands for that name now.

For a name of the module, that is another `name`, or `module:name`. For `Class.attribute` it is
another `attribute`; or `module:function`, which serves as a method; or `module:function()`, which
serves as a property.
"""

_GONE_PACKAGES = {old.rpartition(".")[0] for old in MODULES} - {
    "common",
    "common.data",
    "common.models",
    "common.vision",
}


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def is_earlier_path(name: str) -> bool:
    return name in MODULES or name in _GONE_PACKAGES


class _Finder:
    """A finder in the sense of importlib. It leaves alone all modules that no table names."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _GONE_PACKAGES:
            return ModuleSpec(name, None, is_package=True)
        if name in MODULES:
            return ModuleSpec(name, _AliasLoader())
        if name not in NAMES:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = _RenamingLoader(name, spec.origin)
        return spec


class _AliasLoader(Loader):
    """Gives the very same module under its earlier path, so that patching either changes both."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MODULES[module.__name__])

    def get_code(self, name: str) -> CodeType | None:
        """Return the module's code, for `python -m` with an earlier path."""
        spec: Any = find_spec(MODULES[name])
        return spec.loader.get_code(spec.name)


class _RenamingLoader(SourceFileLoader):
    """Loads a module as usual, and then adds the earlier names of its parts."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        names = NAMES[self.name]

        def look_up(name: str) -> Any:
            if name not in names:
                raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
            return _resolve(names[name], self.name)

        vars(module)["__getattr__"] = look_up
        for old, new in names.items():
            if "." in old:
                owner, attribute = old.split(".")
                setattr(getattr(module, owner), attribute, property(_getter(new)))


def _resolve(target: str, home: str) -> Any:
    module, _, name = target.rpartition(":")
    return getattr(import_module(module or home), name)


def _getter(target: str) -> Callable[[Any], Any]:
    """Return the function that reads an earlier attribute of an instance."""
    if ":" not in target:
        return lambda instance: getattr(instance, target)
    if target.endswith("()"):
        return lambda instance: _resolve(target.removesuffix("()"), "")(instance)
    return lambda instance: MethodType(_resolve(target, ""), instance)
