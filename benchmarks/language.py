"""Language models at a budget of bits, beside rounding to nearest, GPTQ and the dense model.

python benchmarks/language.py [CASE ...] [--folder DIR]

The text is wikitext2/calib.txt and dev.txt, in the folder $TILERANK_TEST_DATA/eval.
"""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from product import kill_half_way, main
from targets import judge

import tilerank as tr
from tilerank.pipelines.models.adapter import examples, generating, hub
from tilerank.pipelines.models.adapter.agreement import Agreement
from tilerank.pipelines.models.samples import Samples

TEXT = Path(os.environ.get("TILERANK_TEST_DATA", "."), "eval", "wikitext2")
CHAT, WINDOWS, GROUP, LEVELS = "HuggingFaceTB/SmolLM2-135M-Instruct", 24, 64, 31


def command(name, out, text=TEXT / "calib.txt", flags=("--bits", "5.5"), memory=1024):
    flags = "--calibration", text, *flags, "--memory", f"{memory}MiB", "-q", "--json"
    return [sys.executable, "-m", "tilerank", "model", "compress", name, "-o", out, *flags]


def finished(line):
    found = json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)
    sizes = (f"{found[name] / 2**20:.0f} MiB" for name in ("bytes_stored", "bytes_after"))
    print(f"  {found['seconds']:.0f} s; {' stored, '.join(sizes)} loaded")
    print(f"  rank avoids an estimated {found['gain_from_rank']:.1%} of the divergence")
    judge("bits", found["bits"], most=5.5)
    judge("peak MiB", found["peak_memory"] / 2**20, most=1024)
    return found


@torch.no_grad()
def scored(dense, tokenizer, **models):
    """On windows from all over text that no model has seen."""
    windows = list(examples.windows(Samples.read(TEXT / "dev.txt").inputs, dense, tokenizer))
    found = {name: Agreement() for name in models}
    for batch in windows[:: len(windows) // WINDOWS][:WINDOWS]:
        wanted, following = dense(**batch).logits[0, :-1], batch["input_ids"][0, 1:]
        for name, model in models.items():
            found[name].predict(wanted, model(**batch).logits[0, :-1].float(), following)
    facts = {name: agreement.facts() for name, agreement in found.items()}
    for name, own in facts.items():
        perplexities = f"{own['perplexity_before']:.2f} to {own['perplexity_after']:.2f}"
        print(f"  {name:<10} perplexity {perplexities}, KL {own['kl_divergence']:.4f}")
    ours = facts["tilerank"]
    judge("perplexity over dense", ours["perplexity_after"] / ours["perplexity_before"], most=1.1)
    return {name: own["kl_divergence"] for name, own in facts.items()}


def decoding(dense, tokenizer, **models):
    prompt = tokenizer("The", return_tensors="pt").input_ids
    was, *rates = generating.decoding_rates([dense, *models.values()], tokenizer, prompt)
    for name, rate in zip(models, rates, strict=True):
        judge(f"{name}, tokens a second over the dense model's {was:.1f}", rate / was, least=1)


def rounded(weight, moments=None):
    """5 bits in groups of 64 with a 16-bit scale and zero. With `moments`, by GPTQ, whose columns
    go in the order of their activations."""
    low, high = weight.unflatten(1, (-1, GROUP)).aminmax(dim=2)
    low, step = low.half().float(), ((high - low) / LEVELS).half().float().clamp(1e-8)

    def nearest(values, group):
        codes = ((values - low[:, group]) / step[:, group]).round().clamp(0, LEVELS)
        return codes * step[:, group] + low[:, group]

    if moments is None:
        return nearest(weight, torch.arange(weight.shape[1]) // GROUP)
    order = moments.diagonal().argsort(descending=True)
    damped = moments[order][:, order].double() + 0.01 * moments.diagonal().mean() * torch.eye(
        len(order)
    )
    root = torch.linalg.cholesky(torch.linalg.inv(damped), upper=True).float()
    columns, errors = weight.T[order], torch.empty_like(weight.T[order])
    for k, column in enumerate(order.tolist()):
        target = columns[k] - root[:k, k] @ errors[:k]
        columns[k] = nearest(target, column // GROUP)
        errors[k] = (target - columns[k]) / root[k, k]
    return columns[order.argsort()].T


@torch.no_grad()
def peers(dense, tokenizer):
    """Each layer's statistics are the dense model's, on the same calibration text."""
    nearest, gptq, moments = copy.deepcopy(dense), copy.deepcopy(dense), {}
    layers = {m: name for name, m in dense.named_modules() if isinstance(m, torch.nn.Linear)}

    def note(module, inputs):
        x = inputs[0].flatten(0, 1)
        moments[module] = moments.get(module, 0) + x.T @ x

    hooks = [module.register_forward_pre_hook(note) for module in layers]
    for batch in examples.calibration_batches(Samples.read(TEXT / "calib.txt"), dense, tokenizer):
        dense(**batch)
    for hook, (module, name) in zip(hooks, layers.items(), strict=True):
        hook.remove()
        nearest.get_submodule(name).weight.copy_(rounded(module.weight))
        gptq.get_submodule(name).weight.copy_(rounded(module.weight, moments.pop(module)))
    return {"nearest": nearest, "gptq": gptq}


def original(name):
    dense = hub.model_of(name).float()
    for parameter in dense.parameters():  # A checkpoint that is mapped leaves them unaligned.
        parameter.data = parameter.data.clone()
    return dense, hub.processor_of(dense)


def chat(bench):
    finished(command(CHAT, out := bench.folder / "m.bllr"))
    (dense, tokenizer), model = original(CHAT), tr.load_model(out)
    found = scored(dense, tokenizer, tilerank=model, **peers(dense, tokenizer))
    for peer in list(found)[1:]:
        judge(f"KL over {peer}'s", found["tilerank"] / found[peer], most=1)
    for question, prompt in generating.prompts([], tokenizer).items():
        print(f"  {question} {generating.answer(model, tokenizer, prompt)!r}")
    tr.compress_model(CHAT, int8 := bench.folder / "int8.bllr", reduce=0, int8=True, progress=False)
    decoding(dense, tokenizer, bits=model, int8=tr.load_model(int8))


def ranks(bench):
    """By rank and to int8, which hold a whole vocabulary matrix."""
    for name, memory, *flags in (("int8", 1024, "0", "--int8"), ("rank", 2048, "0.2")):
        line = command(CHAT, bench.folder / name, flags=("--reduce", *flags), memory=memory)
        found = json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)
        perplexities = f"{found['perplexity_before']:.2f} to {found['perplexity_after']:.2f}"
        print(f"  {name}: {found['seconds']:.0f} s, perplexity {perplexities}", *found["notes"])
        judge(f"{name}, peak MiB", found["peak_memory"] / 2**20, most=memory)


def gpt2(bench):
    finished(command(name := "openai-community/gpt2", out := bench.folder / "m.bllr"))
    (dense, tokenizer), model = original(name), tr.load_model(out)
    scored(dense, tokenizer, tilerank=model)
    decoding(dense, tokenizer, bits=model)


def large(bench):
    """The shape of Llama 3.2 1B, on 2,500 tokens. It is killed in the middle block."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    sizes |= {"num_key_value_heads": 8, "vocab_size": 128_256, "tie_word_embeddings": True}
    config, folder = transformers.LlamaConfig(**sizes), bench.folder / "llama"
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="500MB")
    del model
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
    (text := bench.folder / "text.txt").write_text((TEXT / "calib.txt").read_text()[:11_000])
    line = command(folder, out := bench.folder / "m.bllr", text)
    judge("peak MiB until it was killed", kill_half_way(line, out, "fit block") / 2**20, most=1024)
    print(f"  {finished(line)['tasks_resumed']:,} tasks were kept")


if __name__ == "__main__":
    main({case.__name__: case for case in (chat, ranks, gpt2, large)}, __doc__)
