"""A model's compression as a job: resumed, on workers, in an object store, and its store."""

import copy
import json
import tracemalloc

import pytest
import torch
import zarr
from distributed import get_task_stream
from torch import nn

import networks
import tilerank as tr
from networks import decaying, distance, random_batches, text_batches
from support import interrupted_after, names, sample, stages
from tilerank import errors
from tilerank.cluster.cpu import CPU
from tilerank.pipelines.engine.stage import Task, Tile
from tilerank.pipelines.models import stages as model_stages
from tilerank.pipelines.models.forms import Choice, Form, Layer
from tilerank.storage.commit.parts import PartJournal


def save(dest="m.bllr", model=None, **options):
    given = {"calibration": text_batches(), "processor": networks.tokenizer(), **options}
    return tr.compress_model(model or networks.bert(), dest, **given)


def logits(dest):
    return tr.load_model(dest)(**text_batches(1, seed=1)[0]).logits


@pytest.mark.stress
def test_a_job_resumes_at_every_stage_unless_the_model_or_the_data_has_changed(here):
    whole = save("whole.bllr")
    for done in (1, 5, whole.tasks_run - 3):
        with interrupted_after(done, journal=PartJournal):
            save(dest := f"{done}.bllr")
        with pytest.raises(errors.IncompleteError):
            tr.load_model(dest)
        assert save(dest).tasks_resumed == done
        assert torch.equal(logits(dest), logits("whole.bllr"))
    other = networks.bert()
    other.classifier.bias.data += 1
    for options in ({"model": other}, {"calibration": text_batches(seed=2)}, {"reduce": 0.4}):
        with interrupted_after(3, journal=PartJournal):
            save(overwrite=True)
        assert not save(overwrite=True, **options).tasks_resumed


def test_on_workers_and_in_an_object_store(here, bucket):
    save()
    with tr.local_cluster(1, "1GiB"), get_task_stream() as stream:
        save(dest := f"{bucket}/m.bllr")
    kinds = {str(task["key"][0]).split("-")[0] for task in stream.data if len(task["key"]) == 2}
    assert kinds >= {"survey", "factor", "pack"}
    assert distance(logits(dest), logits("m.bllr")) < 1e-4


def test_little_memory_takes_more_passes_for_the_same_result(here):
    model = decaying(nn.Sequential(*(nn.Linear(*pair) for pair in [(8, 900), (900, 8)] * 6)), 0.5)
    batches, found = random_batches(64, 8), []
    for memory in ("1GiB", "40MiB"):
        report = tr.compress_model(model, memory, calibration=batches, memory=memory, blocks=1)
        found.append(tr.load_model(memory, copy.deepcopy(model))(batches[0]))
    assert stages(report.plan)[0]["tasks"] > 1
    assert distance(*found) < 1e-5


@pytest.mark.parametrize(
    ("layer", "form"),
    [
        (Layer("", 900, 200, None, 4), Form(2)),
        (Layer("", 9000, 101, None, 4), Form(4)),
        (Layer("", 96, 96, (3, 3), 4), Form(1, True)),
    ],
    ids=range(3),
)
def test_a_task_keeps_to_its_plan(layer, form):
    def metric(side):
        return torch.eye(side).numpy() if side < 8192 else torch.ones(side).numpy()

    class Statistics:
        def __getitem__(self, name):
            rows, cols = layer.shape()
            if name in ("/G", "/C"):
                return metric(rows if name == "/G" else cols).copy()
            if name == "/scale":
                return 1.0
            return sample((rows if name == "/W" else 1, cols), "f4")

    choice = Choice(form, int(layer.ranks(form)[-1]))
    for kernel in (
        model_stages.ErrorCurves([layer], Statistics(), None),
        model_stages.Factoring([layer], Statistics(), [choice]),
    ):
        tracemalloc.start()
        kernel(Task((), Tile(range(1), range(1)), CPU, lambda fraction: None))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < model_stages._held(layer) - 40 * model_stages._side(layer) ** 2  # LAPACK's.


def test_the_store_is_zarr_and_damage_is_found(here):
    report = save()
    assert json.loads(json.dumps(report.to_dict()))["layers"][0]["name"]
    assert zarr.open_group("m.bllr", mode="r")["factors"].shape[0] < 1.1 * report.bytes_after
    assert (tr.status("m.bllr").state, tr.verify("m.bllr").ok) == ("complete", True)
    assert tr.info("m.bllr").nbytes == report.bytes_after
    with pytest.raises(errors.FormatError, match="load_model"):
        tr.open("m.bllr")
    with pytest.raises(errors.OutputExistsError):
        save()
    for name in ("factors/c/0", "index/c/0/0", "tokenizer.json", "zarr.json"):
        path = here / "m.bllr" / name
        path.write_bytes(path.read_bytes().replace(b"32", b"33") + b" ")
        for call in (tr.load_model, tr.verify):
            with pytest.raises(errors.DamagedError):
                call("m.bllr")
        save(overwrite=True)
    (here / "m.bllr/notes.txt").write_text("mine")
    with pytest.raises(errors.OutputExistsError, match=r"notes\.txt"):
        save(overwrite=True)
    assert names() == ["m.bllr"]
    tr.compress(sample((9, 9)), "f.bllr", rank=1)
    with pytest.raises(errors.FormatError, match="not a compressed model"):
        tr.load_model("f.bllr")
