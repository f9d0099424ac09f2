"""Language models at a budget of bits, against the dense model and the format's specification."""

import copy
import json
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from distributed import get_task_stream
from safetensors.torch import load_file, save_file

import networks
import tilerank as tr
from networks import distance, sentences, text_batches
from support import bytes_on_disk, interrupted_after, names
from tilerank import errors
from tilerank.cli.main import main
from tilerank.pipelines.models.adapter import hub, packed_kernels, quantized
from tilerank.pipelines.models.streamed import budget, job
from tilerank.storage.commit.parts import PartJournal

pytestmark = pytest.mark.usefixtures("inference")
SIZES = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2, **networks.SIZES}
SIZES |= {"intermediate_size": 200, "num_key_value_heads": 1, "bos_token_id": 2, "eos_token_id": 3}
FAMILIES = {
    "Llama": {"tie_word_embeddings": True},
    "Qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "Qwen3": {"head_dim": 64},
    "Mistral": {"sliding_window": 7},
    "Gemma2": {"head_dim": 32, "final_logit_softcapping": 2.0},
    "GPTNeoX": {},
    "GPT2": {"n_inner": 200},
}


def saved(family="Llama", dtype=torch.float32, spread=0.06):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES, **FAMILIES[family])
    config.initializer_range = spread
    model = transformers.AutoModelForCausalLM.from_config(config).eval().to(dtype)
    model.save_pretrained("dense", max_shard_size="200KB")
    return model


def compressed(bits=7, **options):
    options = {"calibration": text_batches(), "overwrite": True} | options
    return tr.compress_model("dense", "m.bllr", bits=bits, **options)


def divergence(dense, model, batch):
    wanted, found = (m(**batch).logits.float().log_softmax(-1) for m in (dense, model))
    return float((wanted.exp() * (wanted - found)).sum(-1)[batch["attention_mask"] != 0].mean())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    dense, batch = saved(family), text_batches(seed=1)[0]
    report, model = compressed(), tr.load_model("m.bllr")
    assert 6.8 < report.bits == 8 * bytes_on_disk("m.bllr") / dense.num_parameters() <= 7
    assert networks.parameter_bytes(model) == report.bytes_after
    assert report.kl_divergence == pytest.approx(divergence(dense, model, batch), rel=0.4)
    assert distance(model(**batch).logits, dense(**batch).logits) < 0.15
    assert (
        model.generate(batch["input_ids"][:1, :3], max_new_tokens=4, min_new_tokens=4).numel() == 7
    )


@pytest.mark.parametrize("bits", [4, 6, 12])
def test_the_stored_weights_are_those_that_run(bits):
    """With several pieces to a weight, and several panels to a covariance."""
    dense, batch = saved(), text_batches(seed=1)[0]
    for module in dense.modules():
        if isinstance(module, torch.nn.Linear):  # An offset is what rank is good for.
            module.weight += 0.1 * torch.randn(len(module.weight), 1)
    dense.save_pretrained("dense", max_shard_size="200KB")
    with patch.object(budget, "PIECE", 10_000), patch.object(job, "_PANELS", (80,)):
        report = compressed(bits)
    assert bits != 6 or (report.gain_from_rank > 0.03 and report.bytes_in_factors > 0)
    page, found = (Path(__file__).parents[3] / "docs/format.md").read_text(), {}
    exec(re.search(r"```python\n(import[^`]*def weights[^`]*)```", page)[1], found)
    model, rebuilt = tr.load_model("m.bllr"), copy.deepcopy(dense)
    for name, values in found["weights"]("m.bllr").items():
        rebuilt.get_submodule(name).weight.copy_(torch.from_numpy(values))
        assert distance(model.get_submodule(name).weight * 1, torch.from_numpy(values)) < 1e-6
    assert model.lm_head.factors[0] is model.get_input_embeddings().factors[0]
    assert distance(model(**batch).logits, rebuilt(**batch).logits) < 1e-4
    few = batch["input_ids"][:1, :3]  # These take the packed kernels, in bfloat16.
    assert distance(model(few).logits, rebuilt(few).logits) < 0.03
    with patch.multiple(packed_kernels, int4_band=lambda: None, _int8_works=lambda: False):
        for each in (model, tr.load_model("m.bllr")):
            assert distance(each(few).logits, rebuilt(few).logits) < 1e-4
    assert {p.device.type for p in model.to("meta").parameters()} == {"meta"}


@pytest.mark.parametrize(
    "options", [{"bits": 4}, {"bits": 7}, {"bits": None, "reduce": 0}], ids=str
)
def test_a_bfloat16_model_decodes_as_its_weights_would_in_float32(options):
    dense, few = saved(), text_batches(seed=1)[0]["input_ids"][:1, :3]
    for module in dense.modules():
        if isinstance(module, torch.nn.Linear):  # An offset is what rank is good for.
            module.weight += 0.1 * torch.randn(len(module.weight), 1)
    dense.bfloat16().save_pretrained("dense", max_shard_size="200KB")
    report = compressed(**options, int8=not options["bits"])
    model = tr.load_model("m.bllr")
    assert networks.parameter_bytes(model) == report.bytes_after
    assert options["bits"] != 7 or report.bytes_in_factors > 0
    for name in (name for name, m in dense.named_modules() if isinstance(m, torch.nn.Linear)):
        layer = model.get_submodule(name)
        x = torch.randn(layer.weight.shape[1], 3).bfloat16().T
        wanted = x.float() @ (layer.weight * 1).float().T
        assert layer(x).dtype == torch.bfloat16
        assert distance(layer(x).float(), wanted) < 0.01
        with patch.multiple(packed_kernels, int4_band=lambda: None, _int8_works=lambda: False):
            assert distance(layer(x).float(), wanted) < 0.01
    assert model.generate(few, max_new_tokens=4, min_new_tokens=4).numel() == 7


def test_a_large_output_is_the_same_when_it_is_filled_piece_by_piece():
    dense, batch = saved("GPTNeoX", torch.bfloat16), text_batches(seed=1)[0]
    for bias in (p for name, p in dense.named_parameters() if name.endswith("bias")):
        bias.normal_(0, 0.1)
    dense.save_pretrained("dense", max_shard_size="200KB")
    with patch.object(budget, "PIECE", 10_000):
        compressed(9)
    wanted = (model := tr.load_model("m.bllr"))(**batch).logits
    with patch.object(quantized, "_LARGE", 0):
        assert torch.equal(model(**batch).logits, wanted)


def test_error_feedback_and_allocation_beat_rounding_to_nearest():
    dense, batch = saved(), text_batches(seed=1)[0]
    compressed(5.5)  # Narrow weights are padded to whole groups, which leaves them about 4 bits.
    nearest = copy.deepcopy(dense)
    for weight in (p for p in nearest.parameters() if p.ndim == 2):
        low, high = weight.aminmax(dim=1, keepdim=True)
        weight.copy_(((weight - low) * 15 / (high - low)).round() * (high - low) / 15 + low)
    assert divergence(dense, tr.load_model("m.bllr"), batch) < divergence(dense, nearest, batch)


def test_outlying_and_dead_channels_with_very_little_text():
    dense, batch = saved(dtype=torch.bfloat16), text_batches()[0]
    layer = dense.model.layers[0]
    layer.input_layernorm.weight[5] *= 3000
    layer.input_layernorm.weight[6] = 0
    for name in "qkv":
        getattr(layer.self_attn, f"{name}_proj").weight[:, 5] /= 3000
    layer.mlp.gate_proj.weight[:] = 0
    report = tr.compress_model(dense, "m.bllr", bits=9, calibration=batch["input_ids"][:1, :9])
    assert "Perplexity was not measured" in repr(report)
    model = tr.load_model("m.bllr")
    assert (model.dtype, names()) == (torch.bfloat16, ["dense", "m.bllr"])
    assert distance(model(**batch).logits, dense(**batch).logits) < 0.15


@pytest.mark.parametrize("parts", [25, 110])
def test_an_interrupted_job_goes_on(parts, caplog):
    saved()
    whole = compressed()
    with interrupted_after(parts, journal=PartJournal):
        compressed()
    resumed = compressed(memory="700MiB")
    assert resumed.tasks_run <= whole.tasks_run - parts + 2
    assert resumed.kl_divergence == pytest.approx(whole.kl_divergence, rel=0.05)
    assert not caplog.text


@pytest.mark.parametrize("options", [{"bits": 7}, {"bits": None, "reduce": 0.2}], ids=str)
def test_on_workers(options):
    saved()
    wanted = compressed(**options).kl_divergence
    with tr.local_cluster(1, "1GiB"), get_task_stream() as stream:
        assert compressed(**options).kl_divergence == pytest.approx(wanted, rel=0.05)
    assert any("survey" in str(task["key"]) for task in stream.data)


def test_a_budget_out_of_reach_is_refused_with_one_that_can_be_met(caplog):
    saved(spread=0.3)
    with pytest.raises(errors.UnreachableError) as refusal:
        compressed(2)
    least = float(re.search(r"takes (\S+) bits", str(refusal.value))[1])
    assert compressed(least).bits <= least
    assert "harmed this model" in caplog.text


def test_bad_input_is_refused_before_any_work():
    saved()
    for options in ({"reduce": 0.3}, {"int8": True}, {"calibration": None}, {"bits": "many"}):
        with pytest.raises(errors.ArgumentError):
            compressed(**options)
    with pytest.raises(errors.MemoryLimitError, match="smallest limit"):
        compressed(memory="100MiB")
    with pytest.raises(errors.ArgumentError, match="causal language model"):
        tr.compress_model(networks.bert(), "m.bllr", bits=8, calibration=text_batches())
    full = shutil.disk_usage(".")._replace(free=1000)
    with patch("shutil.disk_usage", return_value=full), pytest.raises(errors.DiskSpaceError):
        compressed()
    tensors = load_file(shard := sorted(Path("dense").glob("*.safetensors"))[1])
    save_file({name: tensor * torch.nan for name, tensor in tensors.items()}, "other")
    Path("other").replace(shard)
    with pytest.raises(errors.NotFiniteError):
        compressed()
    save_file({name: tensor.to(torch.int8) for name, tensor in tensors.items()}, shard)
    with pytest.raises(errors.FormatError, match="already quantized"):
        compressed()
    shard.unlink()
    with pytest.raises(errors.NotFoundError, match=shard.name):
        compressed()
    assert names() == ["dense"]


def test_the_commands_on_a_chat_model(capsys):
    def run(line):
        with pytest.raises(SystemExit, match="0"):
            main(line.split())
        return capsys.readouterr().out

    saved()
    tokenizer = networks.tokenizer()
    tokenizer.chat_template = "{% for m in messages %}[MASK] {{ m.content }} {% endfor %}"
    tokenizer.save_pretrained("dense")
    Path("text.txt").write_text("\n".join(sentences(150)))
    done = run("model compress dense -o m.bllr --calibration text.txt --bits 7")
    assert re.search(r"perplexity .* with a KL divergence", done)
    assert tr.verify("m.bllr").ok
    assert tr.info("m.bllr").nbytes == networks.parameter_bytes(tr.load_model("m.bllr"))
    assert tr.plot("m.bllr").axes
    chat = transformers.pipeline("text-generation", tr.load_model("m.bllr"), tokenizer="m.bllr")
    (reply,) = chat([{"role": "user", "content": "w1 w2"}], max_new_tokens=3)
    assert reply["generated_text"][-1]["role"] == "assistant"
    with patch("tilerank.pipelines.models.adapter.measuring.peak_memory", return_value=1):
        found = json.loads(run("model evaluate m.bllr --data text.txt --samples 9 --json"))
    assert 0 < found["kl_divergence"] < 0.01
    assert found["compressed"]["tokens_per_second"] > 0
    assert len(found["compressed"]["replies"]) == 3


@pytest.mark.parametrize(
    ("family", "dtype", "options"),
    [
        ("Llama", torch.bfloat16, {"reduce": 0.3, "blocks": 2}),
        ("GPT2", torch.float64, {"reduce": 0.3, "int8": True}),
        ("Gemma2", torch.float32, {"reduce": 0.2}),
        ("Qwen2", torch.float16, {"reduce": 0, "int8": True}),
        ("Mistral", torch.float32, {"reduce": 0, "int8": True, "calibration": None}),
    ],
)
def test_rank_and_int8_are_streamed_as_well_as_they_are_done_in_memory(family, dtype, options):
    dense, batch = saved(family, dtype), text_batches(seed=1)[0]
    whole = tr.compress_model(dense, "whole.bllr", **{"calibration": text_batches()} | options)
    with patch.object(hub, "model_of", side_effect=AssertionError):
        report = compressed(None, **options)
    model = tr.load_model("m.bllr")
    assert "outside" not in repr(report)
    assert tr.verify("m.bllr").ok
    assert networks.parameter_bytes(model) == report.bytes_after
    assert report.bytes_after == pytest.approx(whole.bytes_after, rel=0.05)
    assert [row.name for row in report.layers] == [row.name for row in whole.layers]
    assert model.dtype == dtype
    found = divergence(dense, model, batch)
    assert found < 1.3 * divergence(dense, tr.load_model("whole.bllr"), batch) + 1e-5
    if report.answers:
        assert report.kl_divergence == pytest.approx(found, rel=0.4, abs=1e-5)


@pytest.mark.parametrize("parts", [20, 60])
def test_an_interrupted_job_by_rank_goes_on(parts, caplog):
    saved()
    whole = compressed(None, reduce=0.2, int8=True)
    with interrupted_after(parts, journal=PartJournal):
        compressed(None, reduce=0.2, int8=True)
    with pytest.raises(errors.MemoryLimitError):  # Loading it whole would lose the work.
        compressed(None, reduce=0.2, int8=True, memory="200MiB")
    resumed = compressed(None, reduce=0.2, int8=True)
    assert resumed.tasks_run <= whole.tasks_run - parts + 2
    assert resumed.kl_divergence == pytest.approx(whole.kl_divergence, rel=0.05)
    assert not caplog.text


def test_the_weights_are_those_that_transformers_would_load():
    dense, batch = saved("Mistral"), text_batches()[0]
    dense.lm_head.weight.neg_()
    dense.save_pretrained("dense")  # The index of the shards stays behind.
    Path("dense/generation_config.json").write_text("")
    unmasked = [batch | {"attention_mask": None}] * 2
    for is_tied in (False, True):  # A head that differs is not tied, whatever this says.
        dense.config.tie_word_embeddings = is_tied
        dense.config.save_pretrained("dense")
        report = compressed(None, reduce=0, int8=True, calibration=unmasked)
        assert ("values differ" in repr(report)) == is_tied
        assert distance(tr.load_model("m.bllr")(**batch).logits, dense(**batch).logits) < 0.1


def test_what_cannot_be_streamed_is_loaded_whole_and_says_so():
    dense, batches = saved(spread=0.3), text_batches()
    report = compressed(None, reduce=0.6, memory="200MiB")
    aside = batches[5]
    labels = aside["input_ids"].masked_fill(aside["attention_mask"] == 0, -100)
    assert np.log(report.perplexity_before) == pytest.approx(
        float(dense(**aside, labels=labels).loss), 1e-4
    )
    assert re.search("outside the memory limit.*smallest limit", repr(report))
    assert "harmed this model" in repr(report)
    placed = [{**b, "position_ids": torch.arange(b["input_ids"].shape[1])[None]} for b in batches]
    assert "holds position_ids" in repr(compressed(None, reduce=0, int8=True, calibration=placed))
    dense.model.norm.half()
    dense.save_pretrained("dense", max_shard_size="200KB")
    with pytest.warns(UserWarning, match="no calibration data"):
        assert "several dtypes" in repr(compressed(None, calibration=None))


@pytest.mark.parametrize("rows", [1, 50])
def test_int8_layers_without_integer_instructions(rows):
    layer, x = torch.nn.Linear(128, 70), torch.randn(rows, 128)
    model, _ = networks.compressed(torch.nn.Sequential(layer), None, reduce=0, int8=True)
    with patch("tilerank.pipelines.models.adapter.integer_kernels._are_exact", lambda: False):
        assert distance(model(x), layer(x)) < 0.015
