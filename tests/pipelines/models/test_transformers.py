"""Models of transformers, from a name or folder to `pipeline`, `generate` and the commands."""

import json
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import networks
import tilerank as tr
from networks import distance, random_batches, sentences, text_batches
from tilerank.cli.main import main

pytestmark = pytest.mark.usefixtures("inference")


class Shapes(TorchDispatchMode):
    def __enter__(self):
        self.seen = set()
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            self.seen.add(tuple(result.shape))
        return result


@pytest.mark.parametrize("options", [{}, {"blocks": 2}, {"int8": True}], ids=str)
@pytest.mark.parametrize("make", [networks.gpt2, networks.t5])
def test_generation_with_tied_factors_and_no_dense_weight(make, options):
    model, batches = make(), text_batches()
    if model.config.is_encoder_decoder:
        batches = [{**batch, "labels": batch["input_ids"]} for batch in batches]
    model.generation_config.max_new_tokens = 5
    report = tr.compress_model(model, "m.bllr", calibration=batches, reduce=0.45, **options)
    with Shapes() as shapes:
        loaded = tr.load_model("m.bllr")
        tokens = loaded.generate(batches[0]["input_ids"][:1, :3])
    assert tokens.shape == model.generate(batches[0]["input_ids"][:1, :3]).shape
    assert (203, 32) not in shapes.seen
    assert loaded.lm_head.factors[1] is loaded.get_input_embeddings().factors[1]
    assert networks.parameter_bytes(loaded) == report.bytes_after <= 0.55 * report.bytes_before
    assert distance(loaded(**batches[0]).logits, model(**batches[0]).logits) < 0.25


def test_padding_counts_for_nothing():
    model, batches = networks.bert("BertForTokenClassification"), text_batches()
    tr.compress_model(model, "a.bllr", calibration=batches)
    for batch in batches:
        batch["input_ids"][batch["attention_mask"] == 0] = 77
    tr.compress_model(model, "b.bllr", calibration=batches)
    one, other = (tr.load_model(name)(**batches[0]).logits for name in ("a.bllr", "b.bllr"))
    assert distance(one, other) < 1e-4


def test_a_masked_language_model_in_half_precision():
    model, batches = networks.bert("BertForMaskedLM").bfloat16(), text_batches()
    report = tr.compress_model(model, "m.bllr", calibration=batches)
    loaded = tr.load_model("m.bllr")
    assert (loaded.dtype, report.reduction >= 0.3) == (torch.bfloat16, True)
    assert distance(loaded(**batches[0]).logits, model(**batches[0]).logits) < 0.2


def test_the_commands_on_a_folder_and_labelled_text(here, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
        return capsys.readouterr().out

    model, texts = networks.bert(), sentences(200)
    model.save_pretrained("bert")
    networks.tokenizer().save_pretrained("bert")
    rows = "".join(f"{k % 2}\t{text}\n" for k, text in enumerate(texts))
    (here / "data.tsv").write_text(f"label\tsentence\n{rows}")
    done = run("model", "compress", "bert", "-o", "m.bllr", "--calibration", "data.tsv")
    assert "by rank" in done
    classify = transformers.pipeline(
        "text-classification", tr.load_model("m.bllr"), tokenizer="m.bllr"
    )
    right = [found["label"] == f"LABEL_{k % 2}" for k, found in enumerate(classify(texts))]
    found = json.loads(run("model", "evaluate", "m.bllr", "--data", "data.tsv", "--json"))
    assert found["compressed"]["score"] == pytest.approx(100 * np.mean(right))
    assert found["compressed"]["bytes"] <= 0.7 * found["original"]["bytes"]
    assert found["compressed"]["peak_memory"] > found["compressed"]["bytes"]
    assert list(found["original"]["latency"]) == ["1", "8"]


def test_a_folder_of_images(here):
    model, rng = networks.resnet(), np.random.default_rng(0)
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    (here / "images").mkdir()
    for k in range(24):
        image = Image.fromarray(rng.integers(256, size=(40, 48, 3), dtype="u1"))
        image.convert(["RGB", "L", "RGBA"][k % 3]).save(f"images/{k}.PNG")
    (here / "images/._0.png").write_bytes(b"what macOS leaves")
    report = tr.compress_model(model, "m.bllr", calibration="images", processor=processor)
    assert report.flops_removed >= 0.3
    loaded, (x,) = tr.load_model("m.bllr"), random_batches(4, 3, 32, 32, count=1)
    assert distance(loaded(x).logits, model(x).logits) < 0.1
    assert (
        len(
            transformers.pipeline("image-classification", loaded, image_processor="m.bllr")(
                "images/1.PNG"
            )
        )
        == 5
    )


def test_a_real_model_by_name(here):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        dense = transformers.AutoModel.from_pretrained(name)
    except OSError:
        pytest.skip("the Hugging Face hub cannot be reached")
    lines = topics["assignment"].splitlines()
    (here / "text.txt").write_text("\n".join(lines))
    report = tr.compress_model(name, "m.bllr", calibration="text.txt", reduce_flops=0, blocks=1)
    encode = transformers.AutoTokenizer.from_pretrained("m.bllr")
    x = encode("The value of the expression is assigned to each name.", return_tensors="pt")
    found, wanted = (
        model(**x).last_hidden_state.mean(1) for model in (tr.load_model("m.bllr"), dense)
    )
    assert report.reduction >= 0.3
    assert torch.cosine_similarity(found, wanted) > 0.97
