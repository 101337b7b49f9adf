"""Stand-ins with the sizes of well-known models, in plain PyTorch, so that nothing is downloaded.

Your own factory can return any module, such as one from transformers or diffusers.
"""

import torch
from torch import nn
from torch.nn import functional


def _layers(count, width, heads):
    layer = nn.TransformerEncoderLayer(width, heads, 4 * width, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, count, enable_nested_tensor=False)


class _Rows(nn.Module):
    """From an image's or a spectrogram's features to a row for each position."""

    def forward(self, features):
        return features.flatten(2).transpose(1, 2)


class _DecoderLayer(nn.Module):
    """One new token attends to the cached text, and then to the cached audio."""

    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.queries = nn.ModuleList([nn.Linear(width, 3 * width), nn.Linear(width, width)])
        self.outputs = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, token, *caches):
        for norm, query, output, cache in zip(self.norms, self.queries, self.outputs, caches, strict=False):
            heads = query(norm(token))[..., : token.shape[-1]].unflatten(-1, (-1, 64)).transpose(1, 2)
            attended = functional.scaled_dot_product_attention(heads, *cache.unbind(1))
            token = token + output(attended.transpose(1, 2).flatten(2))
        return token + self.mlp(self.norms[2](token))


class _Decoder(nn.Module):
    def __init__(self, count, width, vocabulary):
        super().__init__()
        self.layers = nn.ModuleList(_DecoderLayer(width) for _ in range(count))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, token, text, audio):
        for at, layer in enumerate(self.layers):
            token = layer(token, text[:, at], audio[:, at])
        return self.head(token).argmax(-1)


def embedder():
    """BGE-base."""
    return nn.Sequential(nn.Embedding(30522, 768), _layers(12, 768, 12)).half()


def reranker():
    """A MiniLM cross-encoder."""
    return nn.Sequential(nn.Embedding(30522, 384), _layers(6, 384, 12), nn.Linear(384, 1)).half()


def classifier():
    """ViT-B/16."""
    return nn.Sequential(nn.Conv2d(3, 768, 16, 16), _Rows(), _layers(12, 768, 12)).half()


def audio_encoder():
    """Whisper-base's."""
    stem = nn.Conv1d(80, 512, 3, 1, 1), nn.GELU(), nn.Conv1d(512, 512, 3, 2, 1), nn.GELU()
    return nn.Sequential(*stem, _Rows(), _layers(6, 512, 8)).half()


def text_decoder():
    """One step of Whisper-base's."""
    return _Decoder(6, 512, 51865).half()


def denoiser():
    """DiT-XL/2, without its conditioning."""
    blocks = _layers(28, 1152, 16)
    return nn.Sequential(nn.Conv2d(4, 1152, 2, 2), _Rows(), blocks, nn.Linear(1152, 32)).to(torch.bfloat16)


def image_decoder():
    """A VAE's decoder, which makes each side eight times as long."""
    layers, width = [nn.Conv2d(4, 512, 3, padding=1)], 512
    for at, wanted in enumerate((512, 512, 256, 128)):
        layers += [nn.Upsample(scale_factor=2)] * (at > 0)
        for _ in range(6):
            layers += [nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, wanted, 3, padding=1)]
            width = wanted
    return nn.Sequential(*layers, nn.Conv2d(width, 3, 3, padding=1)).to(torch.bfloat16)
