"""Ways in which people write, feed and use their models, beyond the plainest."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import networks
import tilerank as tr
from networks import compressed, decaying, distance, random_batches, sentences, text_batches
from tilerank import errors
from tilerank.pipelines.models.adapter.scoring import EvaluationTask
from tilerank.pipelines.models.samples import Samples

pytestmark = pytest.mark.usefixtures("inference")


class Frozen(nn.Module):
    def __init__(self, context):
        super().__init__()
        self.context, self.body, self.head = context, nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        with self.context():
            x = self.body(x)
        return self.head(x.clone())


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_frozen_part_is_measured_or_left_dense(context):
    model, batches = decaying(Frozen(context)), random_batches(100, 64)
    loaded, report = compressed(model, batches)
    assert distance(loaded(batches[0]), model(batches[0])) < 0.1
    if context is torch.inference_mode:
        assert "no gradient" in report.layers[-1].reason
        with pytest.raises(errors.UnreachableError, match="largest is body: no gradient"):
            compressed(model, batches, reduce=0.6)
    else:
        assert all(layer.rank for layer in report.layers)


@pytest.mark.parametrize("int8", [False, True])
def test_an_encoder_with_a_padding_mask(int8):
    layer = nn.TransformerEncoderLayer(32, 2, 128, batch_first=True)
    model, mask = decaying(nn.TransformerEncoder(layer, 2)), torch.arange(9) > torch.ones(8, 1) * 6
    batches = [{"src": x, "src_key_padding_mask": mask} for x in random_batches(8, 9, 32)]
    loaded, report = compressed(model, batches, int8=int8)
    model.use_nested_tensor = False
    assert max(distance(loaded(**batches[0]), model(**batches[0])), report.output_error) < 0.1


def test_all_in_inference_mode():
    with torch.inference_mode():
        model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3))
        model, batches = decaying(model), random_batches(4, 8, 9, 9)
        loaded, _ = compressed(model, batches, int8=True)
        assert distance(loaded(batches[0]), model(batches[0])) < 0.1


def test_a_first_axis_that_counts_no_samples_is_not_cut():
    model, images = decaying(nn.Conv2d(12, 32, 3)), random_batches(12, 20, 20, count=3)
    assert compressed(model, images)[1].output_error < 0.1


def test_a_compiled_model_and_a_data_loader():
    model, (x,) = decaying(nn.Linear(64, 64)), random_batches(400, 64, count=1)
    wrapper = torch.compile(model, backend="eager")
    tr.compress_model(wrapper, "m.bllr", calibration=DataLoader(TensorDataset(x), 50))
    assert distance(tr.load_model("m.bllr", nn.Linear(64, 64))(x), model(x)) < 0.1


def test_a_single_output_has_an_error_and_no_agreement():
    model = decaying(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1)))
    report = compressed(model, random_batches(100, 64), reduce_flops=1)[1]
    assert (report.agreement, report.output_error > 0) == (None, True)
    assert "outputs differ" in repr(report)
    assert report.notes == ("reduce_flops=1 could not be reached.",)


@pytest.mark.parametrize("family", ["Gemma", "MBart"])
def test_scaled_embeddings_are_factored(family):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    if family == "MBart":
        sizes = {"d_model": 32, "decoder_layers": 1, "decoder_ffn_dim": 64, "scale_embedding": True}
    config = getattr(transformers, f"{family}Config")(**networks.SIZES, **sizes)
    model = decaying(getattr(transformers, f"{family}ForCausalLM")(config))
    batches = text_batches()
    report = tr.compress_model(model, "m.bllr", calibration=batches)
    assert next(layer.rank for layer in report.layers if "embed_tokens" in layer.name)
    loaded = tr.load_model("m.bllr")
    assert distance(loaded(**batches[0]).logits, model(**batches[0]).logits) < 0.1


def test_transformers_may_not_save_or_retie_factors():
    tr.compress_model(networks.gpt2(), "m.bllr", reduce=0, int8=True)
    loaded = tr.load_model("m.bllr")
    loaded.tie_weights()
    with pytest.raises(errors.ArgumentError, match="random weights"):
        loaded.save_pretrained("saved")


def test_an_original_that_changed_after_loading_is_not_compared(here):
    networks.bert().save_pretrained("bert")
    networks.tokenizer().save_pretrained("bert")
    model = transformers.BertForSequenceClassification.from_pretrained("bert")
    model.classifier.weight += 1
    (here / "pairs.csv").write_text("text1,text2\n" + "w1 w2,w3\nw4,w5 w6\n" * 20)
    tr.compress_model(model, "m.bllr", calibration="pairs.csv")
    with pytest.raises(errors.ArgumentError, match="differ from those"):
        tr.evaluate_model("m.bllr", "pairs.csv")


@pytest.mark.parametrize(
    ("names", "metric"), [(["B-X", "O"], "F1"), (["NOUN", "VERB"], "accuracy by word")]
)
def test_tags_by_name_or_number(here, names, metric):
    model = networks.bert("BertForTokenClassification", id2label=dict(enumerate(names)))
    encode, texts = networks.tokenizer(), sentences(20)
    tags = [model(**encode(t, return_tensors="pt")).logits[0, 1:-1].argmax(1) for t in texts]
    for spelling in (names, "01"):
        labels = [" ".join(spelling[number] for number in row) for row in tags]
        score = EvaluationTask(Samples(here, texts, labels), model, encode).run(model)[1]
        assert (score.metric, score.value) == (metric, 100)
    with pytest.raises(errors.FormatError, match="'PER', which the model lacks"):
        EvaluationTask(Samples(here, ["w1"], ["PER"]), model, encode)
