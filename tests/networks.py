"""Small models and their inputs, built here."""

import copy

import torch
import transformers
from torch import nn

import tilerank as tr

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{k}" for k in range(198))]
SIZES = {"vocab_size": len(WORDS), "max_position_embeddings": 40}


def decaying(model, rate=0.8):
    """Give every weight a spectrum that falls, as trained ones have, and every norm statistics."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1:
                u, s, v = torch.linalg.svd(torch.randn_like(parameter).flatten(1), False)
                parameter.copy_(((u * 2 * rate ** torch.arange(len(s))) @ v).view_as(parameter))
            elif name.endswith("bias"):
                parameter.normal_(0, 0.1)
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.running_mean.normal_(0, 0.1)
                module.running_var.uniform_(0.05, 0.2)
    return model.eval()


def bert(kind="BertForSequenceClassification", **options):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(num_hidden_layers=1, **SIZES, **sizes, **options)
    return decaying(getattr(transformers, kind)(config))


def gpt2():
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 2, "eos_token_id": 3}
    return decaying(transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, **sizes)))


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **sizes)
    return decaying(transformers.T5ForConditionalGeneration(config))


def resnet():
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 48], "depths": [1, 1], "num_labels": 5}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    return decaying(transformers.ResNetForImageClassification(config))


def tokenizer():
    return transformers.BertTokenizer(vocab={word: k for k, word in enumerate(WORDS)})


def sentences(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 20, (count,), generator=generator).tolist()
    drawn = (torch.randint(5, len(WORDS), (n,), generator=generator) for n in lengths)
    return [" ".join(WORDS[k] for k in tokens) for tokens in drawn]


def text_batches(count=6, seed=0):
    texts, encode = sentences(16 * count, seed), tokenizer()
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    return [encode(texts[k::count], **options) for k in range(count)]


def random_batches(*shape, count=6, seed=0):
    return list(torch.randn(count, *shape, generator=torch.Generator().manual_seed(seed)))


def compressed(model, batches, **options):
    report = tr.compress_model(model, "m.bllr", calibration=batches, overwrite=True, **options)
    loaded = tr.load_model("m.bllr", copy.deepcopy(model).to("meta"))
    assert parameter_bytes(loaded) == report.bytes_after
    return loaded, report


def distance(found, wanted):
    found, wanted = found.detach().double(), wanted.detach().double()
    assert found.shape == wanted.shape
    return float((found - wanted).norm() / wanted.norm())


def parameter_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())
