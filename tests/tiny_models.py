"""Real architectures at toy sizes, saved as `save_pretrained` saves them."""

import json
import tempfile
from pathlib import Path

import torch
import transformers as hf
from tokenizers import ByteLevelBPETokenizer

from common.methods.captioning.demo import SOUNDS

LAYERS = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
TOKENS = dict(vocab_size=300, bos_token_id=0, eos_token_id=0)


def save(kind, folder):
    torch.manual_seed(0)
    for part in globals()[kind]():
        if isinstance(part, dict):
            (folder / "preprocessor_config.json").write_text(json.dumps(part))
        else:
            part.save_pretrained(folder)
    return folder


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    statistics = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    return hf.ResNetForImageClassification(config), {"size": 32, "crop_pct": 0.875, **statistics}


def dinov2():
    config = hf.Dinov2Config(image_size=28, patch_size=14, **LAYERS)
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 28, "width": 28}}
    return hf.Dinov2Model(config), {"do_center_crop": True, **sizes}


def wide_dinov2():
    """Its linear layers are large enough to be quantised."""
    config = hf.Dinov2Config(image_size=28, patch_size=7, **LAYERS | {"hidden_size": 192})
    return hf.Dinov2Model(config), dinov2()[1]


def siglip():
    tokenizer = _tokenizer()
    tokenizer.pad_token = "<end>"
    text = {
        **LAYERS,
        **TOKENS,
        "max_position_embeddings": 16,
        "projection_size": LAYERS["hidden_size"],
    }
    vision = {**LAYERS, "image_size": 32, "patch_size": 8}
    model = hf.SiglipModel(hf.SiglipConfig(text_config=text, vision_config=vision))
    torch.nn.init.constant_(model.logit_scale, 4.0)
    processor = {
        "image_processor_type": "SiglipImageProcessor",
        "size": {"height": 32, "width": 32},
    }
    return model, tokenizer, processor


def whisper():
    """Its window is two seconds."""
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    both = {f"{end}_{name}": n for end in ("encoder", "decoder") for name, n in sizes.items()}
    tokens = TOKENS | {"pad_token_id": 0, "decoder_start_token_id": 0}
    config = hf.WhisperConfig(d_model=16, max_source_positions=100, init_std=0.2, **both, **tokens)
    return hf.WhisperForConditionalGeneration(config), hf.WhisperFeatureExtractor(chunk_length=2)


def wav2vec2():
    convolutions = {
        "conv_dim": [8] * 7,
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
    }
    heads = {"tdnn_dim": [8] * 5, "xvector_output_dim": 8}
    config = hf.Wav2Vec2Config(initializer_range=0.3, **convolutions, **heads, **LAYERS)
    return hf.Wav2Vec2ForXVector(config), hf.Wav2Vec2FeatureExtractor()


def ctc():
    config = wav2vec2()[0].config
    with tempfile.TemporaryDirectory() as folder:
        letters = ["<pad>", "<s>", "</s>", "<unk>", *"|ABCDEFGHIJKLMNOPQRSTUVWXYZ'"]
        (file := Path(folder, "vocab.json")).write_text(
            json.dumps({c: n for n, c in enumerate(letters)})
        )
        tokenizer = hf.Wav2Vec2CTCTokenizer(str(file))
    return hf.Wav2Vec2ForCTC(config), hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), tokenizer)


def ast():
    config = hf.ASTConfig(max_length=128, num_mel_bins=32, initializer_range=0.2, **LAYERS)
    extractor = hf.ASTFeatureExtractor(max_length=128, num_mel_bins=32)
    return hf.ASTForAudioClassification(config), extractor


def gpt2():
    config = hf.GPT2Config(
        n_embd=16, n_layer=2, n_head=2, n_positions=64, initializer_range=0.3, **TOKENS
    )
    return hf.GPT2LMHeadModel(config), _tokenizer()


def llama():
    config = hf.LlamaConfig(num_key_value_heads=1, initializer_range=0.3, **LAYERS, **TOKENS)
    return hf.LlamaForCausalLM(config), _tokenizer()


def bert():
    tokenizer = _tokenizer()
    tokenizer.pad_token = "<end>"
    return hf.BertModel(hf.BertConfig(initializer_range=0.3, **LAYERS, **TOKENS)), tokenizer


def _tokenizer():
    pieces = ByteLevelBPETokenizer()
    texts = [" and then ".join(SOUNDS)] * 3
    pieces.train_from_iterator(texts, 300, special_tokens=["<end>"], show_progress=False)
    return hf.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<end>")
