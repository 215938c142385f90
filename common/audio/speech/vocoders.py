"""The vocoders that `--vocoder` names, which turn log-mel spectrograms back into sound."""

from functools import partial

import numpy as np
import torch

from common.audio.spectrogram import LogMel
from common.audio.speech.griffin_lim import Vocoder, griffin_lim
from common.audio.speech.mel_pitch import PitchTracker
from common.core.devices import default_device
from common.core.errors import UserError, first_line, missing_extra
from common.core.storage import expand_home
from common.models.network import as_network

GRIFFIN_LIM = "griffin-lim"


def load_vocoder(name: str, features: LogMel) -> Vocoder:
    """Return `griffin-lim`, or the SpeechT5 HiFi-GAN of a Hub id or folder."""
    if name == GRIFFIN_LIM:
        return partial(griffin_lim, features, as_network(PitchTracker(features)))
    if features != LogMel():
        raise UserError(
            f"--vocoder {name} needs SpeechT5's features, which the `small` and `demo` presets "
            "have and this run has not. Leave out --vocoder."
        )
    try:
        from transformers import AutoConfig, SpeechT5HifiGan, SpeechT5HifiGanConfig
    except ImportError:
        raise missing_extra("--vocoder", "transformers", "pretrained") from None
    source = str(expand_home(name))
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        fits = isinstance(config, SpeechT5HifiGanConfig) and (
            (config.model_in_dim, config.sampling_rate, np.prod(config.upsample_rates))
            == (features.mels, features.sample_rate, features.hop_size)
        )
        if not fits:
            raise ValueError("it is not a SpeechT5 HiFi-GAN for 80 mels at 16 kHz")
        network: torch.nn.Module = SpeechT5HifiGan.from_pretrained(
            source, config=config, use_kernels=False
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load --vocoder {name}: {first_line(error)}. Give a Hub "
            f"id such as microsoft/speecht5_hifigan, its folder, or {GRIFFIN_LIM}."
        ) from None
    device = default_device()
    network.requires_grad_(False).eval().to(device)
    return lambda log_mels: network(torch.from_numpy(log_mels).float().to(device)).cpu().numpy()
