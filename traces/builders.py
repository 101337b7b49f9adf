"""Each data set's networks, as its authors ran them. A builder returns the module and its inputs."""

import math
import tarfile
from types import MethodType

import torch
from torch import nn

from gpucast_data.importers.source import first_csv_files

_ENERGAIZER_CONFIGS = {
    "Qwen/Qwen2-1.5B": {
        "model_type": "qwen2",
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "vocab_size": 151936,
        "use_cache": False,
    },
    "facebook/opt-1.3b": {
        "model_type": "opt",
        "hidden_size": 2048,
        "ffn_dim": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "use_cache": False,
    },
    # The library's defaults are this model.
    "apple/mobilevit-small": {"model_type": "mobilevit"},
}


def timm_network(name, batch, size=None, channels_last=False, deployed=False):
    """``deployed`` merges branches and keeps norms in 16 bits, as --reparam and --fast-norm do.

    Upstream does not list its flags. The inference tables' parameter counts are the merged networks', and
    without 16-bit norms many of their times would be faster than DRAM allows.
    """
    import timm

    module = timm.create_model(name)
    # Only now, as some networks run a pass as they are built that a fast norm fails on the meta device.
    for layer in module.modules():
        if hasattr(layer, "_fast_norm"):
            layer._fast_norm = deployed
    if deployed:
        module = timm.utils.reparameterize_model(module.eval(), inplace=True)
    channels, *sides = module.pretrained_cfg.get("input_size", (3, 224, 224))
    images = torch.empty(batch, channels, *([size, size] if size else sides))
    if channels_last:
        return module.to(memory_format=torch.channels_last), images.to(memory_format=torch.channels_last)
    return module, images


def kernelbench_program(source):
    """This runs the program's Python."""
    names = {"__name__": "benchmark_program"}
    exec(source, names)
    module = names["Model"](*names["get_init_inputs"]())
    # They were timed as built, without eval(): batch norms take statistics, and dropout is on.
    module.train = MethodType(lambda self, mode=True: self, module)
    return module, tuple(names["get_inputs"]())


class _FullExperts(nn.Module):
    """NeuSight's Switch Transformer runs every expert on a buffer of its full capacity."""

    def __init__(self, sparse, capacity):
        super().__init__()
        self.gate, self.experts, self.capacity = sparse.router.classifier, sparse.experts, capacity

    def forward(self, hidden):
        buffer = hidden[:, : self.capacity].flatten(0, 1)
        for expert in self.experts.values():
            buffer = expert(buffer)
        routed = hidden.clone()
        routed[:, : self.capacity] = buffer.unflatten(0, (len(hidden), -1))
        return self.gate(hidden).softmax(-1).amax(-1, keepdim=True) * routed


class _Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return self.model(**inputs)[0]


def neusight_network(config, batch, tokens, training):
    import transformers

    tokens = torch.empty(batch, tokens, dtype=torch.int64)
    inputs, maker = {"input_ids": tokens}, transformers.AutoModelForCausalLM
    if config["model_type"] == "bert":
        maker = (
            transformers.AutoModelForPreTraining
            if training
            else transformers.AutoModelForSequenceClassification
        )
    elif config["model_type"] == "switch_transformers":
        inputs, maker = inputs | {"decoder_input_ids": tokens}, transformers.AutoModelForSeq2SeqLM
    # The version that was measured kept the cache as it came, where today's copies it.
    settings = transformers.AutoConfig.for_model(**config | {"use_cache": False})
    model = maker.from_config(settings, attn_implementation="eager", dtype=torch.float32)
    for parent in list(model.modules()):
        if hasattr(getattr(parent, "mlp", None), "experts"):
            parent.mlp = _FullExperts(parent.mlp, config["expert_capacity"])
    return _Logits(model), inputs


def energaizer_network(name, dtype, batch, tokens):
    import transformers

    dtype = {"bf16": torch.bfloat16, "fp32": torch.float32}[dtype]
    settings = transformers.AutoConfig.for_model(**_ENERGAIZER_CONFIGS[name])
    model = transformers.AutoModel.from_config(settings, attn_implementation="eager", dtype=dtype)
    if math.isnan(tokens):
        return model, torch.empty(batch, 3, settings.image_size, settings.image_size, dtype=dtype)
    return model, torch.empty(batch, int(tokens), dtype=torch.int64)


def kernelbench_sources(paths):
    """Each program's Python, which defines ``Model``, ``get_init_inputs`` and ``get_inputs``."""
    (timings,) = first_csv_files(paths, "kernelbench", "timings.csv")
    with tarfile.open(timings.with_name("programs.tar.gz")) as packed:
        files = ((it.name, packed.extractfile(it)) for it in packed if it.name.endswith(".py"))
        return {name.removeprefix("./"): file.read().decode() for name, file in files if file}
