"""BERT-base, trained for one epoch on SST-2 sentences, as a subject for benchmarks/models.py."""

import csv
import sys
from pathlib import Path

import torch
import transformers

BASE = "google-bert/bert-base-uncased"


def finetuned(table, folder):
    """The folder of the model, which is trained unless it is there."""
    if Path(folder, "model.safetensors").exists():
        return str(folder)
    with open(table, encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(BASE).train()
    rows.sort(key=lambda row: len(tokenizer.tokenize(row["sentence"])))  # For little padding.
    batches = [rows[start : start + 32] for start in range(0, len(rows), 32)]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-5, fused=True)
    rate = transformers.get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for position in torch.randperm(len(batches)):
        batch = batches[position]
        inputs = tokenizer([row["sentence"] for row in batch], padding=True, return_tensors="pt")
        model(**inputs, labels=torch.tensor([int(row["label"]) for row in batch])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        rate.step()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


if __name__ == "__main__":
    finetuned(*sys.argv[1:])
