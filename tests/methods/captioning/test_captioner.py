"""The captioning networks, their loss and their search."""

from itertools import product

import numpy as np
import pytest
import torch
import transformers
from harness import CAPTIONING, words
from torch.nn import functional as F

from common.audio.files import decode_audio
from common.cli.catalogue import load_recipe
from common.core.samples import Sound
from common.methods.captioning.build import make_decoder
from common.methods.captioning.decoding import Search, _winner, beam_search, shortest_unrepeated
from common.methods.captioning.inputs import make_audio_encoder, padded
from common.methods.captioning.losses import keyword_loss, token_losses
from common.methods.captioning.vocabulary import IGNORED, Subwords, Words, teacher_forced
from recipes.captioning import make_model

PAIRS = [("small", "small"), ("whisper", "gpt2"), ("ast", "llama")]


@pytest.fixture
def make(tiny_model):
    def make(encoder, decoder):
        parts = [name if name == "small" else tiny_model(name) for name in (encoder, decoder)]
        flags = words("--encoder", parts[0], "--decoder", parts[1], "--bridge-seconds 0.5")
        config = load_recipe(str(CAPTIONING))[0].parse(flags)
        torch.manual_seed(1)
        audio = make_audio_encoder(config)
        text, vocabulary = make_decoder(config, ["one two three"])
        model = make_model(config, audio, text)
        return model.eval().requires_grad_(False), vocabulary

    return make


def noise(seconds):
    samples = int(16_000 * seconds)
    wave = np.random.default_rng(samples).normal(0, 0.1, samples) * np.linspace(0, 1, samples)
    return Sound(wave, 16_000).render()


def hear(model, *seconds):
    batch = padded([model.encoder.spectrogram(noise(length)) for length in seconds])
    sound, mask = model.encode(**dict(zip(("values", "mask"), batch.values(), strict=True)))
    return model.bridge(sound), mask


@pytest.mark.slow
@pytest.mark.parametrize(("encoder", "decoder"), PAIRS)
def test_nothing_depends_on_the_rest_of_the_batch(make, encoder, decoder):
    model, vocabulary = make(encoder, decoder)
    lengths, search = (0.001, 0.73, 2.0, 4.51), Search(3, 6, 2)  # the last spans several windows
    tokens = torch.tensor([[0, 2, 3]])
    together = model.decode(*hear(model, *lengths), tokens.expand(4, -1))
    said = beam_search(model, *hear(model, *lengths), vocabulary, search)
    for row, length in enumerate(lengths):
        alone = model.decode(*hear(model, length), tokens)[0]
        torch.testing.assert_close(together[row], alone, atol=2e-4, rtol=0)
        assert beam_search(model, *hear(model, length), vocabulary, search) == [said[row]]
    assert (together[0] - together[1]).abs().max() > 1e-3


@pytest.mark.parametrize(("encoder", "decoder"), PAIRS)
def test_greedy_search_with_the_cache_is_the_plain_loop(make, encoder, decoder):
    model, vocabulary = make(encoder, decoder)
    prefix, mask, said = *hear(model, 1.0), []
    while len(said) < 8:
        logits = model.decode(prefix, mask, torch.tensor([[vocabulary.start, *said]]))[0, -1]
        logits[[*vocabulary.suppressed_tokens, *([] if said else [vocabulary.end])]] = -torch.inf
        if (token := logits.argmax().item()) == vocabulary.end:
            break
        said.append(token)
    assert beam_search(model, prefix, mask, vocabulary, Search(1, 8, 0)) == [said]


@pytest.mark.parametrize("no_repeat", [0, 1, 2])
def test_a_wide_beam_finds_the_best_of_all_captions(make, no_repeat):
    model, vocabulary = make("small", "small")
    model.decoder.embedding *= 3
    prefix, mask = hear(model, 1.0)

    def chance(caption):
        text = teacher_forced(vocabulary, [caption])
        return -F.cross_entropy(
            model.decode(prefix, mask, text["tokens"])[0], text["targets"][0], reduction="sum"
        )

    def is_allowed(caption):
        runs = [caption[at : at + no_repeat] for at in range(len(caption) - no_repeat + 1)]
        return not no_repeat or len(set(runs)) == len(runs)

    every = [c for length in (1, 2, 3, 4) for c in product((2, 3, 4), repeat=length)]
    best = max(filter(is_allowed, every), key=chance)
    assert beam_search(model, prefix, mask, vocabulary, Search(500, 4, no_repeat, 0)) == [[*best]]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_run_is_said_twice(make, size):
    model, vocabulary = make("small", "gpt2")
    model.decoder.network.transformer.wpe.weight.zero_()  # which makes it go round in circles

    def repeats(no_repeat):
        (said,) = beam_search(model, *hear(model, 1.0), vocabulary, Search(2, 40, no_repeat))
        runs = [tuple(said[at : at + size]) for at in range(len(said) - size + 1)]
        return len(runs) - len(set(runs))

    assert repeats(0) > 0
    assert repeats(size) == 0


def test_repeats_are_allowed_where_the_captions_have_them():
    assert shortest_unrepeated([[1, 2, 1, 2]]) == 3
    assert shortest_unrepeated([[1, 2, 3, 4, 9, 1, 2, 3, 4], [5]]) == 5


@pytest.mark.parametrize(("kind", "seconds"), [("whisper", 2.0), ("ast", 0.9)])
def test_encoders_agree_with_transformers(make, tiny_model, kind, seconds):
    encoder, folder, content = make(kind, "small")[0].encoder, tiny_model(kind), noise(seconds)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    inputs = extractor(decode_audio(content, 16_000), sampling_rate=16_000, return_tensors="pt")
    network = transformers.AutoModel.from_pretrained(folder)
    theirs = getattr(network, "encoder", network) if kind == "whisper" else network
    theirs = theirs(**inputs).last_hidden_state
    if kind == "ast":
        theirs = theirs[:, 2:].unflatten(1, (2, -1)).mean(1)
    ours, _ = encoder(*padded([encoder.spectrogram(content)]).values())
    torch.testing.assert_close(ours, theirs, atol=1e-2, rtol=0)


def test_whisper_hears_a_short_clip_without_padding(make):
    encoder = make("whisper", "small")[0].encoder
    frames, _ = encoder(*padded([encoder.spectrogram(noise(0.5))]).values())
    assert frames.shape[1] == 25


def test_the_end_of_text_is_a_target_though_it_also_pads(tiny_model):
    vocabulary = Subwords.load(str(tiny_model("gpt2")))
    text = teacher_forced(vocabulary, [[7], [8, 9, 10]])
    assert text["tokens"].tolist() == [[0, 7, 0, 0], [0, 8, 9, 10]]
    assert text["targets"].tolist() == [[7, 0, IGNORED, IGNORED], [8, 9, 10, 0]]
    assert vocabulary.end not in vocabulary.encode("a <end> b")


def test_the_loss_is_torchs_smoothed_cross_entropy():
    logits = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(0))
    targets = torch.tensor([[1, 0, IGNORED], [4, 2, 0]])
    theirs = F.cross_entropy(logits.mT, targets, label_smoothing=0.2, reduction="sum")
    torch.testing.assert_close(token_losses(logits, targets, 0.2)["loss"], theirs)


def test_the_keyword_loss_is_the_cross_entropy_of_each_word():
    logits = torch.randn(2, 5, generator=torch.Generator().manual_seed(0))
    ours = keyword_loss(logits, torch.tensor([[1, 0, IGNORED], [4, 2, 0]]), 0, 0.2)
    words = logits[[0, 1, 1]], torch.tensor([1, 4, 2])
    torch.testing.assert_close(ours, F.cross_entropy(*words, label_smoothing=0.2, reduction="sum"))


def test_words_keep_their_inner_marks():
    vocabulary = Words.of(['It\'s a "hi-hat", Café.'])
    assert vocabulary.decode(vocabulary.encode("café: it's a HI-HAT")) == "café it's a hi-hat"
    assert vocabulary.encode("unheard") == [Words.UNKNOWN]


def test_the_consensus_is_what_most_of_the_probability_agrees_with():
    alike = [[1, 2, 3, 4], [1, 2, 3, 5], [1, 2, 3, 4, 6]]
    assert _winner([[7, 8, 9, 10], *alike], [-1.0, -1.2, -1.3, -1.4], 0) == alike[0]
    assert _winner([[7, 8, 9, 10], *alike], [-1.0, -9.0, -9.0, -9.0], 0) == [7, 8, 9, 10]
